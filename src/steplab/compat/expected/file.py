"""PyTorch's expected-accuracy files: `name,accuracy,graph_breaks`, read and written again."""

import csv
import difflib
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from steplab.compat.formulas import escape_formula
from steplab.core import values
from steplab.core.errors import InputError, unknown
from steplab.core.keys import at
from steplab.readers import tables
from steplab.readers.text import read_text

WORDS = {
    "wrong": "fail_accuracy",
    "error": "fail_to_run",
    "oom": "OOM",
    "timeout": "timeout",
    "unsupported": "unsupported",
    "inconclusive": "inconclusive",
    "skipped": "pass_due_to_skip",
    "ok": "pass",
}
"""How the file writes each status, from the worst to the best."""

STATUSES = {
    **{status: status for status in WORDS},
    **{word.lower(): status for status, word in WORDS.items()},
    **dict.fromkeys(("eager_1st_run_fail", "eager_2nd_run_fail", "eager_fail_to_run"), "error"),
    **dict.fromkeys(("model_fail_to_load", "infra_error"), "error"),
    **dict.fromkeys(("eager_1st_run_oom", "eager_2nd_run_oom"), "oom"),
    "eager_two_runs_differ": "inconclusive",
    "not_bitwise_equivalent": "wrong",
}
"""The status that each word stands for."""

_COLUMNS = ("name", "accuracy", "graph_breaks")


@dataclass(frozen=True)
class Expectation:
    status: str | None
    graph_breaks: int | None
    """Either is None if its cell is empty, and is then not compared."""


class ExpectedFile:
    """Keeps all rows and columns, to write them back. The constructor raises InputError."""

    def __init__(self, path: Path, *, may_be_new: bool = False) -> None:
        self.path = path.expanduser()
        self.models: dict[str, Expectation] = {}
        self._row_of: dict[str, list[list[str]]] = {}
        text = "" if may_be_new and not os.path.lexists(self.path) else read_text(self.path)
        if may_be_new and not text.strip():
            text = ",".join(_COLUMNS)
        self._delimiter, numbered, start = self._table(text)
        self._rows = [row for _, row in numbered]
        self._header = self._rows[start]
        for number, row in numbered[start + 1 :]:
            with at(f"{path}, line {number}"):
                self._read_row(row)

    def check_writable(self) -> None:
        target = self.path.resolve()
        if target.exists() and not target.is_file():
            raise InputError(f"cannot rewrite {self.path}: it is not a plain file")
        if not os.access(target.parent, os.W_OK):
            raise InputError(f"cannot write {self.path}: its folder is missing or read-only")

    def set(self, name: str, status: str, graph_breaks: int | None) -> None:
        """Updates a model's row. It keeps a status word that means the same, such as `infra_error`
        for `error`, and keeps the old count if `graph_breaks` is None."""
        if name not in self._row_of:
            self._rows.append([""] * len(self._header))
            self._row_of[name] = [self._rows[-1]]
            self._put(self._rows[-1], "name", name)
        for row in self._row_of[name]:
            if name not in self.models or self.models[name].status != status:
                self._put(row, "accuracy", WORDS[status])
            if graph_breaks is not None:
                self._put(row, "graph_breaks", str(graph_breaks))

    def write(self) -> None:
        """Replaces the file in one step, so that a reader never sees half of it."""
        target = self.path.resolve()
        temporary = target.with_name(f".{target.name}.{os.getpid()}.tmp")
        try:
            with temporary.open("w", encoding="utf-8", newline="") as file:
                writer = csv.writer(file, delimiter=self._delimiter, lineterminator="\n")
                writer.writerows(map(escape_formula, row) for row in self._rows)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, temporary)
            temporary.replace(target)
        except OSError as error:
            raise InputError(f"cannot write {self.path}: {error.strerror}") from None
        finally:
            temporary.unlink(missing_ok=True)

    def _table(self, text: str) -> tuple[str, list[tables.Row], int]:
        """The delimiter, the rows with their line numbers, and the index of the header."""
        delimiter, start = tables.find_header(self.path, text, _is_header, ",".join(_COLUMNS))
        rows = list(tables.split_rows(self.path, text, delimiter))
        number, header = rows[start]
        with at(f"{self.path}, line {number}"):
            _check_titles(tables.titles(header))
        return delimiter, rows, start

    def _read_row(self, row: list[str]) -> None:
        line = "".join(row).strip()
        if not line or row[0].lstrip().startswith(("#", "```")) or row == self._header:
            return
        if any("\n" in self._get(row, title) for title in _COLUMNS) or _has_unclosed_quote(row):
            raise InputError("a quote before this line is not closed")
        name, word, breaks = (self._get(row, title) for title in _COLUMNS)
        if tables.is_sum(name) and not word:
            return
        if not name:
            raise InputError("the row has no name")
        if word and word.lower() not in STATUSES:
            raise unknown("accuracy", word, STATUSES)
        with at("graph_breaks"):
            count = values.whole(0)(re.sub(r"^0+(?=\d)|,0{1,2}$", "", breaks)) if breaks else None
        expectation = Expectation(STATUSES.get(word.lower()), count)
        if self.models.setdefault(name, expectation) != expectation:
            raise InputError(f"{name} is in the file twice, with different values")
        self._row_of.setdefault(name, []).append(row)

    def _get(self, row: list[str], title: str) -> str:
        cell = dict(zip(tables.titles(self._header), row, strict=False)).get(title, "")
        return tables.clean(cell)

    def _put(self, row: list[str], title: str, text: str) -> None:
        if title not in tables.titles(self._header):
            self._header.append(title)
        row += [""] * (len(self._header) - len(row))
        row[tables.titles(self._header).index(title)] = text


def _is_header(titles: list[str]) -> bool:
    return "name" in titles and ("accuracy" in titles or "graph_breaks" in titles)


def _check_titles(titles: list[str]) -> None:
    """Refuses a misspelt title, whose column would otherwise be ignored without warning."""
    for wanted in _COLUMNS:
        if titles.count(wanted) > 1:
            raise InputError(f"there are two columns named {wanted}")
        close = difflib.get_close_matches(wanted, titles, n=1, cutoff=0.85)
        if close and wanted not in titles:
            raise unknown("column", close[0], [wanted])


def _has_unclosed_quote(row: list[str]) -> bool:
    """An open quote in a column that we do not read would hide the models below it."""
    return any(re.search(r"\n\S+[,;\t|](pass|fail_\w+)\b", cell) for cell in row)

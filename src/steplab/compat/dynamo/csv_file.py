"""One accuracy or performance CSV of PyTorch's dynamo harness."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from steplab.compat.dynamo.file_names import COUNTERS, TIMINGS, FileLabels, labels_of
from steplab.compat.expected.file import STATUSES
from steplab.core.errors import InputError, nearest, unknown
from steplab.core.keys import at
from steplab.readers.numbers import read_numbers
from steplab.readers.tables import CsvTable, is_sum, read_table

MAX_ROWS = 20_000
_WANTED = "dev,name,batch_size with speedup or accuracy"
_WHOLE = ("batch_size", *COUNTERS)
_UNITS = {
    **dict.fromkeys(("speedup", "compression_ratio"), ("x", "×")),
    **dict.fromkeys(("eager_peak_mem", "dynamo_peak_mem"), ("gb",)),
    "abs_latency": ("ms",),
    "compilation_latency": ("s", "sec"),
}
_TITLES = ("dev", "name", "tag", "accuracy", *_WHOLE, *TIMINGS)


@dataclass(frozen=True)
class DynamoRow:
    labels: FileLabels
    name: str
    tag: str
    accuracy: str | None
    """The harness's status, such as `fail_accuracy`. None in a performance file."""
    figures: dict[str, float]
    """By title, without the empty cells."""

    @property
    def batch(self) -> int | None:
        return int(self.figures.get("batch_size", 0)) or None


def read_rows(
    path: Path, given: FileLabels, decimal: str | None, notice: Callable[[str], None]
) -> list[DynamoRow]:
    """`given` overrides what the file's name says. Raises InputError."""
    table = _table(path, notice)
    labels, figures = given.over(labels_of(path.stem)), _figures(table, decimal)
    texts = zip(*(table.column(title) for title in _TITLES[:4]), strict=True)
    rows = []
    for (device, name, tag, word), own in zip(texts, figures, strict=True):
        with at(f"{path}, line {name.line}"):
            if not name.text:
                raise InputError("the row has no name")
            if not re.fullmatch(r"([a-z]+(:\d+)?)?", device.text.lower()):
                raise InputError(f"dev {device.text[:60]!r} is not a device, such as cuda")
            accuracy = _word(word.text) if "accuracy" in table.titles else None
        on_device = labels._replace(device=device.text.lower() or labels.device)
        rows.append(DynamoRow(on_device, name.text, tag.text, accuracy, own))
    return rows


def _table(path: Path, notice: Callable[[str], None]) -> CsvTable:
    table = read_table(
        path, lambda row: "name" in row and ("speedup" in row or "accuracy" in row), _WANTED
    )
    if "speedup" in table.titles and "accuracy" in table.titles:
        raise InputError(
            f"{path} has both speedup and accuracy; the harness writes them to two files"
        )
    for title in table.titles:  # a figure under a misspelt title would be lost unnoticed
        guess = nearest(title, _TITLES) or ""
        if guess not in table.titles and title.replace("_", "") == guess.replace("_", "") != "":
            table.titles[table.titles.index(title)] = guess
        elif guess and guess not in table.titles and title.startswith(guess):
            notice(f"{path}: the column {title} is ignored; rename it to {guess} to import it")
    while table.rows and _is_footer(table):
        notice(f"{path}, line {table.rows.pop()[0]} is left out as a footer")
    if len(table.rows) > MAX_ROWS:
        raise InputError(f"{path} is over the limit of {MAX_ROWS:,} rows")
    return table


def _is_footer(table: CsvTable) -> bool:
    filled = [cell for cell in table.rows[-1][1] if cell]
    return is_sum(filled[0]) or (len(filled) == 1 and " " in filled[0])


def _word(text: str) -> str:
    if not text:
        return ""
    if text.strip("0.,") == "":  # the harness pads the row of a crashed model with zeros
        return "fail_to_run"
    if text.lower() not in STATUSES or text.lower() == "ok":
        raise unknown("accuracy", text, STATUSES.keys() - {"ok"})
    return text if text.endswith("OOM") else text.lower()


def _figures(table: CsvTable, decimal: str | None) -> list[dict[str, float]]:
    """Each row's numbers by title. The decimal mark is inferred from all columns together."""
    titles = [title for title in (*_WHOLE, *TIMINGS) if title in table.titles]
    places = [(row, t, cell) for t in titles for row, cell in enumerate(table.column(t))]
    try:
        numbers = read_numbers([cell for *_, cell in places], table.delimiter, decimal)
    except InputError as error:
        raise InputError(f"{table.path}, {error}") from None
    figures: list[dict[str, float]] = [{} for _ in table.rows]
    for (row, title, cell), (value, unit) in zip(places, numbers, strict=True):
        if math.isnan(value):
            continue
        if problem := _problem(title, value, unit):
            raise InputError(f"{table.path}, line {cell.line}: {title} {cell.text!r} {problem}")
        figures[row][title] = value
    return figures


def _problem(title: str, value: float, unit: str) -> str | None:
    if unit and unit.lower() not in _UNITS.get(title, ()):
        return f"must have the unit {_UNITS[title][0]}" if title in _UNITS else "must have no unit"
    if value < 0 and title != "compilation_latency":  # a difference of two times may be negative
        return "is negative"
    if abs(value) > 1e12 or 0 < abs(value) < 1e-12:
        return "is out of range"
    return "is not a whole number" if title in _WHOLE and value % 1 else None

"""Reads a CSV as a spreadsheet saves it.

`csv` splits the rows. This module adds what `csv` lacks: it finds the header below any title rows,
and skips blank rows and comments. The delimiter is the one that yields the expected header, because
`csv.Sniffer` is misled by title rows and by decimal commas.
"""

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple
from unicodedata import normalize

from steplab.core.errors import InputError
from steplab.readers.text import MAX_TEXT_BYTES, read_text

DELIMITERS = ",;\t|"
_MAX_ROWS_ABOVE_HEADER = 200
_MARKED_AS_TEXT = re.compile(r"=\"(.*)\"|'(.*?)'?")
_SUMS = re.compile(r"((grand |sub)?totals?|sum|average|(geo)?mean):?", re.IGNORECASE)

Row = tuple[int, list[str]]
"""The number of the row's last line in the file, and its cells."""


class Cell(NamedTuple):
    line: int
    text: str


@dataclass(frozen=True)
class CsvTable:
    path: Path
    delimiter: str
    titles: list[str]
    rows: list[Row]
    """The data rows. Each has one cell for each title, passed through `clean`."""

    def column(self, title: str) -> list[Cell]:
        """The cells under this title, or empty cells if the table has no such column."""
        if self.titles.count(title) > 1:
            raise InputError(f"{self.path} has two columns named {title}; rename or delete one")
        if title not in self.titles:
            return [Cell(line, "") for line, _ in self.rows]
        place = self.titles.index(title)
        return [Cell(line, row[place]) for line, row in self.rows]


def read_table(
    path: Path, is_header: Callable[[list[str]], bool], wanted: str, limit: int = MAX_TEXT_BYTES
) -> CsvTable:
    """The table below the first row whose titles pass `is_header`. Raises InputError.

    `wanted` describes the expected header, for the error when there is none.
    """
    text = read_text(path, limit)
    delimiter, start = find_header(path, text, is_header, wanted)
    rows = islice(split_rows(path, text, delimiter), start, None)
    header = [clean(cell) for cell in next(rows)[1]]
    while not header[-1]:
        header.pop()
    table = CsvTable(path, delimiter, titles(header), [])
    for line, row in rows:
        cells = [clean(cell) for cell in row]
        if _is_remark(cells) or cells[: len(header)] == header:
            continue
        _check_row(table, line, cells)
        table.rows.append((line, cells + [""] * (len(header) - len(cells))))
    return table


def find_header(
    path: Path, text: str, is_header: Callable[[list[str]], bool], wanted: str
) -> tuple[str, int]:
    """The delimiter, and the header's index among the rows."""
    declared = re.match(r'"?sep=(.)', text, re.IGNORECASE)
    for delimiter in (declared[1].strip('"') if declared else "") + DELIMITERS:
        for index, (_, row) in enumerate(
            islice(split_rows(path, text, delimiter), _MAX_ROWS_ABOVE_HEADER)
        ):
            if is_header(titles(row)):
                return delimiter, index
    raise InputError(f"{path} lacks the header {wanted}")


def split_rows(path: Path, text: str, delimiter: str) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, row
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from None


def titles(row: list[str]) -> list[str]:
    """A header's cells in one spelling: `Batch Size` becomes `batch_size`."""
    return [re.sub(r"[\s-]+", "_", clean(cell).lower()) for cell in row]


def clean(cell: str) -> str:
    """The cell without padding or invisible characters, and without the `'...` or `="..."` that
    keeps a spreadsheet from converting text."""
    if not cell.isascii():
        cell = normalize("NFC", re.sub("[\u200b\u200e\ufeff]", "", cell))
    text = cell.strip()
    if text.startswith(("'", '="')) and (marked := _MARKED_AS_TEXT.fullmatch(text)):
        return marked[1] or marked[2] or ""
    return text


def _is_remark(cells: list[str]) -> bool:
    """Whether the row is blank, a comment, or a line of Markdown around the table."""
    line = "".join(cells)
    return not line.strip("-:") or line.startswith("```") or re.match("#($|[ #])", line) is not None


def is_sum(cell: str) -> bool:
    """Whether the cell labels a spreadsheet's summary row, as `Total` or `Average` does."""
    return _SUMS.fullmatch(cell) is not None


def _check_row(table: CsvTable, line: int, cells: list[str]) -> None:
    count = len(table.titles)
    if any(cells[count:]):
        advice = "; quote a number or name that holds a comma" if table.delimiter == "," else ""
        raise InputError(
            f"{table.path}, line {line} has {len(cells)} cells, but the header has {count}{advice}"
        )
    for cell in cells:
        # A quoted cell may span lines. If those lines look like rows, its closing quote is missing.
        if "\n" in cell and any(
            part.count(table.delimiter) >= count - 1 for part in cell.split("\n")[1:]
        ):
            first = line - cell.count("\n")
            raise InputError(f"{table.path}: a quote near line {first} is not closed")

"""A CSV as a spreadsheet saves it: any delimiter, titles above the header, blank rows."""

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
_HEADER_WITHIN = 200
_FORMULA = re.compile(r"\s*(?:[=@]|[+-](?![\d.,]*$))")
_AS_TEXT = re.compile(r"=\"(.*)\"|'(.*?)'?")
_SUMS = re.compile(r"((grand |sub)?totals?|sum|average|(geo)?mean):?", re.IGNORECASE)

Row = tuple[int, list[str]]
"""With the number of its last line."""


class Cell(NamedTuple):
    line: int
    text: str


@dataclass(frozen=True)
class CsvTable:
    path: Path
    delimiter: str
    titles: list[str]
    rows: list[Row]
    """Those below the header that hold something, each with a clean cell for every title."""

    def column(self, title: str) -> list[Cell]:
        """Empty cells, if there is no such column."""
        if self.titles.count(title) > 1:
            raise InputError(f"{self.path} has two columns of {title}")
        if title not in self.titles:
            return [Cell(line, "") for line, _ in self.rows]
        place = self.titles.index(title)
        return [Cell(line, row[place]) for line, row in self.rows]


def read_table(
    path: Path, is_header: Callable[[list[str]], bool], wanted: str, limit: int = MAX_TEXT_BYTES
) -> CsvTable:
    """`is_header` gets a row's titles; `wanted` describes them in a refusal. Raises InputError."""
    text = read_text(path, limit)
    delimiter, start = find_header(path, text, is_header, wanted)
    rows = islice(split_rows(path, text, delimiter), start, None)
    header = [clean(cell) for cell in next(rows)[1]]
    while not header[-1]:
        header.pop()
    table = CsvTable(path, delimiter, titles(header), [])
    for line, row in rows:
        cells = [clean(cell) for cell in row]
        if is_remark(cells) or cells[: len(header)] == header:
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
        for index, (_, row) in enumerate(islice(split_rows(path, text, delimiter), _HEADER_WITHIN)):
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
    return [re.sub(r"[\s-]+", "_", clean(cell).lower()) for cell in row]


def clean(cell: str) -> str:
    """Without padding, and without the marks that keep a spreadsheet from converting text."""
    if not cell.isascii():
        cell = normalize("NFC", re.sub("[\u200b\u200e\ufeff]", "", cell))
    text = cell.strip()
    if text.startswith(("'", '="')) and (marked := _AS_TEXT.fullmatch(text)):
        return marked[1] or marked[2] or ""
    return text


def is_remark(cells: list[str]) -> bool:
    """A blank row, a comment, or a line of Markdown around the table."""
    line = "".join(cells)
    return not line.strip("-:") or line.startswith("```") or re.match("#($|[ #])", line) is not None


def is_sum(cell: str) -> bool:
    """Whether it is the label of a spreadsheet's row of sums."""
    return _SUMS.fullmatch(cell) is not None


def inert(cell: str) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    return f"'{cell}" if _FORMULA.match(cell) else cell


def _check_row(table: CsvTable, line: int, cells: list[str]) -> None:
    count = len(table.titles)
    if any(cells[count:]):
        advice = "; quote a number or name that holds a comma" if table.delimiter == "," else ""
        raise InputError(
            f"{table.path}, line {line} has {len(cells)} cells and the header {count}{advice}"
        )
    for cell in cells:
        # A note may have several lines, but those do not look like rows.
        if "\n" in cell and any(
            part.count(table.delimiter) >= count - 1 for part in cell.split("\n")[1:]
        ):
            first = line - cell.count("\n")
            raise InputError(f"{table.path}: a quote near line {first} is not closed")

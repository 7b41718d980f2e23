"""Plain-text tables. Columns that do not fit continue in a second table below.

rich's Table would wrap or cut cells instead, which makes numbers and names hard to read or copy.
"""

import re
import textwrap
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len
from rich.text import Text

_GAP = "  "
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
STATUS_STYLES = {"ok": "green", "planned": "", "skipped": "yellow", "inconclusive": "yellow"}


@dataclass(frozen=True)
class Column:
    title: str
    cells: Sequence[str]
    left: bool = False

    @property
    def width(self) -> int:
        return max(cell_len(cell) for cell in (self.title, *self.cells))

    def padded(self) -> list[Text]:
        width = self.width
        texts = [Text(self.title, "bold"), *(self._styled(cell) for cell in self.cells)]
        for text in texts:
            (text.pad_right if self.left else text.pad_left)(width - text.cell_len)
        return texts

    def _styled(self, cell: str) -> Text:
        style = STATUS_STYLES.get(cell, "red") if self.title == "status" else ""
        return Text(printable(cell).replace("\n", " "), style)


def column_of(
    rows: Iterable[object], title: str, field: str, write: Callable[[Any], str] = str
) -> Column:
    """One field of each row. A row that lacks it, or has None, gets an empty cell."""
    values = (getattr(row, field, None) for row in rows)
    return Column(title, ["" if value is None else write(value) for value in values])


def clipped(text: str, max_length: int, kept_at_end: int = 0) -> str:
    if len(text) <= max_length:
        return text
    return f"{text[: max_length - kept_at_end - 1]}…{text[len(text) - kept_at_end :]}"


def end_of(name: str, max_length: int = 28) -> str:
    """Shortens a name from the left, since the end of a path says more than its start."""
    return clipped(name, max_length, max_length - 1)


def printable(text: str) -> str:
    """Replaces control characters, so that a name or message cannot send terminal escape codes."""
    return _CONTROL.sub("?", text)


def table(labels: Sequence[Column], columns: Sequence[Column], width: int) -> Iterator[Text]:
    """The lines of the table. `labels` name the rows, and are repeated in each part."""
    for number, part in enumerate(_parts(labels, columns, width)):
        if number:
            yield Text()
        for row, cells in enumerate(zip(*(c.padded() for c in (*labels, *part)), strict=True)):
            if not row or not number or any(column.cells[row - 1] for column in part):
                line = Text(_GAP).join(cells)
                line.rstrip()
                yield line


def fits(labels: Sequence[Column], columns: Sequence[Column], width: int) -> bool:
    """Whether the table comes in one part."""
    return len(_parts(labels, columns, width)) == 1


def _parts(labels: Sequence[Column], columns: Sequence[Column], width: int) -> list[list[Column]]:
    """Splits the columns into groups that each fit the width. Empty columns are left out."""
    max_length = width - sum(label.width + len(_GAP) for label in labels) + len(_GAP)
    parts: list[list[Column]] = [[]]
    left = max_length
    for column in (column for column in columns if any(column.cells)):
        needed = column.width + len(_GAP)
        if parts[-1] and needed > left:
            parts.append([])
            left = max_length
        parts[-1].append(column)
        left -= needed
    return parts


def paragraph(text: str, width: int, style: str = "") -> Text:
    """Wrapped at spaces only, so that a path or a command can still be copied."""
    lines = [
        textwrap.fill(
            line, width, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
        )
        for line in printable(text).split("\n")
    ]
    return Text("\n".join(lines), style)

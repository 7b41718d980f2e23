"""A table's data, before layout. The macro in `table.html` renders it as a sortable table."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class DisplayColumn:
    """A column. It is sorted by its values, and None is an empty cell."""

    title: str
    values: Sequence[Any]
    write: Callable[[Any], str] = str
    is_text: bool = False
    detail: bool = False
    """Whether only the HTML page shows it; the terminal and GitHub comments leave it out."""
    links: Sequence[str | None] = ()
    """The link target of each text cell, within the page."""
    tones: Sequence[str] = ()
    """For a column of statuses: the colour of each, as the dashboard names them."""

    @property
    def cells(self) -> list[str]:
        return ["" if value is None else self.write(value) for value in self.values]


@dataclass(frozen=True)
class DisplayTable:
    title: str
    fields: Sequence[DisplayColumn]
    """The columns. The first one labels the rows."""
    note: str = ""

    @property
    def filled(self) -> list[DisplayColumn]:
        return [field for field in self.fields if any(field.cells)]

    @property
    def length(self) -> int:
        return len(self.fields[0].values)

    def rows(self) -> Iterable[Iterable[tuple[DisplayColumn, Any, str]]]:
        """Each cell with its column and its value."""
        columns = (
            [(field, *pair) for pair in zip(field.values, field.cells, strict=True)]
            for field in self.filled
        )
        return zip(*columns, strict=True)

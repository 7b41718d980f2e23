"""Reads a CSV file of measurements, with the columns `series,time,value`."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from unicodedata import normalize

from steplab.core.errors import InputError, unknown
from steplab.readers.numbers import DECIMALS, Number, read_numbers
from steplab.readers.tables import Cell, CsvTable, is_sum, read_table, titles
from steplab.readers.times import DATE_ORDERS, read_times

MAX_BYTES = 100_000_000
ROLES = {
    "series": ("series", "series_name", "name", "benchmark", "model", "workload", "case", "metric"),
    "time": ("time", "date", "timestamp", "datetime", "night", "day"),
    "value": ("value", "values", "result", "measurement"),
}
"""The titles that are recognised for each column, in order of preference."""


@dataclass(frozen=True, kw_only=True)
class CsvConventions:
    """The user's flags for what the file itself leaves ambiguous."""

    decimal: str | None = None
    dates: str | None = None
    keep_order: bool = False
    columns: Mapping[str, str] = field(default_factory=dict)
    """For `series`, `time` or `value`, the title of its column if that is not one in ROLES."""

    def __post_init__(self) -> None:
        for kind, word, valid in (
            ("decimal mark", self.decimal, DECIMALS),
            ("order of dates", self.dates, DATE_ORDERS),
            *(("role of a column", role, tuple(ROLES)) for role in self.columns),
        ):
            if word is not None and word not in valid:
                raise unknown(kind, word, valid)


@dataclass(frozen=True)
class MeasuredSeries:
    """One series, with its rows in time order."""

    name: str
    times: list[str]
    values: list[float]
    """NaN where the cell is empty."""


def read_series(
    path: Path, conventions: CsvConventions, notice: Callable[[str], None]
) -> list[MeasuredSeries]:
    """Returns the series sorted by name. Raises InputError."""
    table, names, times, cells = _columns(path, conventions, notice)
    try:
        numbers = read_numbers(cells, table.delimiter, conventions.decimal)
        order = [float(line) for line, _ in times]
        if not conventions.keep_order:
            order = read_times(times, table.delimiter, conventions.decimal, conventions.dates)
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    gaps = [cell.line for cell, number in zip(cells, numbers, strict=True) if math.isnan(number[0])]
    if len(gaps) == len(cells):
        raise InputError(f"{path} has no values")
    if gaps:
        notice(f"{path}: rows without a value are gaps, but count in the index ({_lines(gaps)})")
    rows: dict[str, list[int]] = defaultdict(list)
    for row in sorted(range(len(order)), key=order.__getitem__):
        rows[names[row].text].append(row)
    ties = [
        times[b].line for own in rows.values() for a, b in pairwise(own) if order[a] == order[b]
    ]
    if ties:
        notice(f"{path}: rows with equal times stay in the file's order ({_lines(ties)})")
    if similar := _look_alike(rows):
        notice(f"{path}: {similar[0]!r} and {similar[1]!r} look alike, but count as two series")
    for own in rows.values():
        _check_units(path, [(cells[row], numbers[row]) for row in own])
    return [
        MeasuredSeries(name, [times[row].text for row in own], [numbers[row].value for row in own])
        for name, own in sorted(rows.items())
    ]


def _columns(
    path: Path, conventions: CsvConventions, notice: Callable[[str], None]
) -> tuple[CsvTable, list[Cell], list[Cell], list[Cell]]:
    wanted = ",".join(conventions.columns.get(role, role) for role in ROLES)
    wanted += "; name other columns as in --column value=TITLE"
    table = read_table(path, lambda row: bool(_roles(row, conventions)), wanted, MAX_BYTES)
    roles = _roles(table.titles, conventions)
    if not conventions.keep_order and roles["time"] == "time" and "date" in table.titles:
        table = _with_dates(table)
    while table.rows and _is_footer(table, roles):
        notice(f"{path}, line {table.rows.pop()[0]} is left out as a footer")
    names, times, cells = (table.column(roles.get(role, "?")) for role in ROLES)
    if "series" not in roles:
        names = [Cell(line, path.stem) for line, _ in names]
    for role, column in {"series": names, "time": [] if conventions.keep_order else times}.items():
        if line := next((line for line, text in column if not text), None):
            raise InputError(f"{path}, line {line} has no {role}; fill it in, or delete the row")
    if not cells:
        raise InputError(f"{path} has no rows below its header")
    return table, names, times, cells


def _roles(row: list[str], conventions: CsvConventions) -> dict[str, str]:
    """The title of each role's column. Empty if this row is not the header."""
    by_plain_title = {re.sub(r"_?[(\[].*|:$", "", title): title for title in row} | {
        t: t for t in row
    }
    found = {}
    for role, usual in ROLES.items():
        names = titles([conventions.columns[role]]) if role in conventions.columns else usual
        if title := next((by_plain_title[name] for name in names if name in by_plain_title), None):
            found[role] = title
    needed = {"value", *conventions.columns} | (set() if conventions.keep_order else {"time"})
    if sum(map(bool, row)) > len(found):  # another column may be what tells the series apart
        needed.add("series")
    return found if needed <= found.keys() and len(found) > 1 else {}


def _with_dates(table: CsvTable) -> CsvTable:
    """Joins each time of day with the date in its row."""
    date, time = table.titles.index("date"), table.titles.index("time")
    rows = [
        (line, [*row[:time], f"{row[date]} {row[time]}", *row[time + 1 :]])
        if re.match(r"\d\d?:\d\d", row[time])
        else (line, row)
        for line, row in table.rows
    ]
    return replace(table, rows=rows)


def _is_footer(table: CsvTable, roles: dict[str, str]) -> bool:
    """Whether the last row holds sums or a single remark, and not a measurement."""
    row = table.rows[-1][1]
    filled = [cell for cell in row if cell]
    timed = "time" not in roles or re.search(r"\d", row[table.titles.index(roles["time"])])
    return len(filled) == 1 or (not timed and is_sum(filled[0]))


def _look_alike(names: Iterable[str]) -> tuple[str, str] | None:
    """Two names that differ only in case, spacing, Unicode form or a final full stop."""
    first: dict[str, str] = {}
    for name in names:
        plain = " ".join(normalize("NFKC", name).casefold().rstrip(".").split())
        if first.setdefault(plain, name) != name:
            return first[plain], name
    return None


def _check_units(path: Path, series: list[tuple[Cell, Number]]) -> None:
    units = {number.unit: cell for cell, number in series if not math.isnan(number.value)}
    if len(units) > 1:
        one, two = sorted(units.values())[:2]
        raise InputError(
            f"{path}, line {one.line}: {one.text!r} has a different unit from {two.text!r} "
            f"on line {two.line}; write a series in one unit"
        )


def _lines(lines: list[int]) -> str:
    return f"line {min(lines)}" + (f" and {len(lines) - 1:,} more" if lines[1:] else "")

"""A CSV of measurements: `series,time,value`."""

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
"""The titles that a column may have, the best first."""


@dataclass(frozen=True, kw_only=True)
class CsvConventions:
    """Settles what a file leaves open."""

    decimal: str | None = None
    dates: str | None = None
    keep_order: bool = False
    columns: Mapping[str, str] = field(default_factory=dict)
    """The title of the column for each role, where it has none of the usual ones."""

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
    """In time order."""

    name: str
    times: list[str]
    values: list[float]
    """NaN where the cell is empty."""


def read_series(
    path: Path, spelling: CsvConventions, notice: Callable[[str], None]
) -> list[MeasuredSeries]:
    """By name. Raises InputError."""
    table, names, times, cells = _columns(path, spelling, notice)
    try:
        numbers = read_numbers(cells, table.delimiter, spelling.decimal)
        order = [float(line) for line, _ in times]
        if not spelling.keep_order:
            order = read_times(times, table.delimiter, spelling.decimal, spelling.dates)
    except InputError as error:
        raise InputError(f"{path}, {error}") from None
    gaps = [cell.line for cell, number in zip(cells, numbers, strict=True) if math.isnan(number[0])]
    if len(gaps) == len(cells):
        raise InputError(f"{path} has no values")
    if gaps:
        notice(f"{path}: rows without a value keep their index ({_lines(gaps)})")
    rows: dict[str, list[int]] = defaultdict(list)
    for row in sorted(range(len(order)), key=order.__getitem__):
        rows[names[row].text].append(row)
    ties = [
        times[b].line for own in rows.values() for a, b in pairwise(own) if order[a] == order[b]
    ]
    if ties:
        notice(f"{path}: rows with the time of another stay in the file's order ({_lines(ties)})")
    if twins := _look_alike(rows):
        notice(f"{path}: {twins[0]!r} and {twins[1]!r} look alike, but count as two series")
    for own in rows.values():
        _check_units(path, [(cells[row], numbers[row]) for row in own])
    return [
        MeasuredSeries(name, [times[row].text for row in own], [numbers[row].value for row in own])
        for name, own in sorted(rows.items())
    ]


def _columns(
    path: Path, spelling: CsvConventions, notice: Callable[[str], None]
) -> tuple[CsvTable, list[Cell], list[Cell], list[Cell]]:
    wanted = ",".join(spelling.columns.get(role, role) for role in ROLES)
    wanted += "; name other columns as in --column value=TITLE"
    table = read_table(path, lambda row: bool(_roles(row, spelling)), wanted, MAX_BYTES)
    roles = _roles(table.titles, spelling)
    if not spelling.keep_order and roles["time"] == "time" and "date" in table.titles:
        table = _with_dates(table)
    while table.rows and _is_footer(table, roles):
        notice(f"{path}, line {table.rows.pop()[0]} is left out as a footer")
    names, times, cells = (table.column(roles.get(role, "?")) for role in ROLES)
    if "series" not in roles:
        names = [Cell(line, path.stem) for line, _ in names]
    for role, column in {"series": names, "time": [] if spelling.keep_order else times}.items():
        if line := next((line for line, text in column if not text), None):
            raise InputError(f"{path}, line {line} has no {role}; fill it in, or delete the row")
    if not cells:
        raise InputError(f"{path} has no rows below its header")
    return table, names, times, cells


def _roles(row: list[str], spelling: CsvConventions) -> dict[str, str]:
    """Each role's title, or nothing if this is not the header."""
    bare = {re.sub(r"_?[(\[].*|:$", "", title): title for title in row} | {t: t for t in row}
    found = {}
    for role, usual in ROLES.items():
        names = titles([spelling.columns[role]]) if role in spelling.columns else usual
        if title := next((bare[name] for name in names if name in bare), None):
            found[role] = title
    needed = {"value", *spelling.columns} | (set() if spelling.keep_order else {"time"})
    if sum(map(bool, row)) > len(found):  # another column may be what tells the series apart
        needed.add("series")
    return found if needed <= found.keys() and len(found) > 1 else {}


def _with_dates(table: CsvTable) -> CsvTable:
    """A time of day belongs to the date in the column beside it."""
    date, time = table.titles.index("date"), table.titles.index("time")
    rows = [
        (line, [*row[:time], f"{row[date]} {row[time]}", *row[time + 1 :]])
        if re.match(r"\d\d?:\d\d", row[time])
        else (line, row)
        for line, row in table.rows
    ]
    return replace(table, rows=rows)


def _is_footer(table: CsvTable, roles: dict[str, str]) -> bool:
    """A last row of sums, or of one remark."""
    row = table.rows[-1][1]
    filled = [cell for cell in row if cell]
    timed = "time" not in roles or re.search(r"\d", row[table.titles.index(roles["time"])])
    return len(filled) == 1 or (not timed and is_sum(filled[0]))


def _look_alike(names: Iterable[str]) -> tuple[str, str] | None:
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
            f"{path}, line {one.line}: {one.text!r} has another unit than {two.text!r} "
            f"on line {two.line}; write a series in one unit"
        )


def _lines(lines: list[int]) -> str:
    return f"line {min(lines)}" + (f" and {len(lines) - 1:,} more" if lines[1:] else "")

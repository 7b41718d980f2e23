"""Reads dates as spreadsheets write them.

`datetime` and dateutil parse each date. This module adds the choice between day first and month
first, which dateutil makes silently, and anew for each cell. Here one order must fit the whole
column, and the file is refused if two orders fit and sort the rows differently.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime

from steplab.core.errors import InputError
from steplab.readers.numbers import read_numbers
from steplab.readers.tables import Cell

DATE_ORDERS = ("dmy", "mdy", "ymd")
_NUMERIC = re.compile(r"(\d{1,2})([-/.]) ?(\d{1,2})\2 ?(\d{4}|\d{1,2})\.?(?:[ ,T]+(.*))?")
_NUMBER = re.compile(r"[+-]?(\d[\d,' ]*\.?\d*|\d{1,3}(\.\d{3})+(,\d+)?)([eE][+-]?\d+)?")
_YEAR = 365 * 86400


def read_times(
    cells: Sequence[Cell], delimiter: str, decimal: str | None, dates: str | None
) -> list[float]:
    """For each cell, a number by which to sort it in time. The cells are all dates or all numbers.

    `dates` is one of DATE_ORDERS, or None to infer it from the cells. Raises InputError, with a
    message that starts at the line number.
    """
    lines = {text: line for line, text in reversed(cells)}
    distinct = sorted(Cell(line, text) for text, line in lines.items())
    numbers = [c for c in distinct if _NUMBER.fullmatch(c.text)]
    if len(numbers) == len(distinct):
        times = [number.value for number in read_numbers(distinct, delimiter, decimal)]
    elif odd := next((cell for cell in numbers if len(cell.text) != len("20240131")), None):
        raise InputError(f"line {odd.line}: the time {odd.text!r} is a number, but others are not")
    else:
        times = _timestamps(distinct, dates)
    by_text = {cell.text: time for cell, time in zip(distinct, times, strict=True)}
    return [by_text[text] for _, text in cells]


def read_date(text: str) -> datetime | None:
    """The date, in UTC unless it names a zone. None if the text is not a date, or if its meaning
    depends on the order of day and month, as that of 01/02/2024 does."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        if _NUMERIC.fullmatch(text) or not (parsed := _with_dateutil(text)):
            return None
        moment = parsed
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _timestamps(cells: list[Cell], order: str | None) -> list[float]:
    readings = [_readings(cell, [order] if order else DATE_ORDERS) for cell in cells]
    possible = list(readings[0])
    for cell, reading in zip(cells, readings, strict=True):
        if not (left := [each for each in possible if each in reading]):
            raise InputError(
                f"line {cell.line}: {cell.text!r} has day and month in a different order from "
                "the dates above it; write them all as YYYY-MM-DD"
            )
        possible = left
    columns = {each: [reading[each] for reading in readings] for each in possible}
    spans = {each: max(times) - min(times) for each, times in columns.items()}
    # Reading the days as years would spread a few weeks over decades, so such orders are dropped.
    likely = [each for each in possible if spans[each] < 5 * max(min(spans.values()), _YEAR)]
    first, *others = (sorted(range(len(cells)), key=columns[each].__getitem__) for each in likely)
    for other in others:
        if other != first:
            cell = next(cells[a] for a, b in zip(first, other, strict=True) if a != b)
            options = " or ".join(f"--dates {each}" for each in likely)
            raise InputError(
                f"line {cell.line}: the date {cell.text!r} is ambiguous; give {options}"
            )
    return columns[likely[0]]


def _readings(cell: Cell, orders: Sequence[str]) -> dict[str, float]:
    """The cell's timestamp under each of these orders in which it is a valid date."""
    match, found = _NUMERIC.fullmatch(cell.text), {}
    for order in orders:
        with suppress(ValueError):
            if moment := read_date(_as_iso(match, order) if match else cell.text):
                found[order] = moment.timestamp()
    if not found:
        how = f" in the order {orders[0]}" if len(orders) == 1 else " with a year"
        raise InputError(
            f"line {cell.line}: the time {cell.text[:60]!r} is neither a number nor a date{how}; "
            "--keep-order takes the rows as they come"
        )
    return found


def _as_iso(match: re.Match[str], order: str) -> str:
    """Raises ValueError if the three numbers are not a date in this order."""
    parts = dict(zip(order, match.group(1, 3, 4), strict=True))
    form = "%d %m %Y" if len(parts["y"]) == 4 else "%d %m %y"
    day = datetime.strptime("{d} {m} {y:0>2}".format_map(parts), form)
    return f"{day.date()} {match[5] or ''}".strip()


def _with_dateutil(text: str) -> datetime | None:
    from dateutil import parser  # imported late, because most files have ISO dates

    # dateutil takes a missing year or month from `default`. Two different defaults reveal that.
    with suppress(ValueError, OverflowError):
        one, two = (
            parser.parse(text[:100], default=datetime(year, month, 1), tzinfos=_zone)
            for year, month in ((2000, 1), (2004, 3))
        )
        return one if one == two and one.timestamp() else None
    return None


def _zone(_name: str | None, offset: int | None) -> int:
    """Treats a zone that has only a name as UTC. That shifts the whole column equally."""
    return offset or 0

"""Dates as spreadsheets write them. A whole column decides what `01/02/2024` means."""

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
    """Numbers that put the cells in time order. Errors begin with the line.

    Cells are dates, or all numbers. `dates` is one of DATE_ORDERS, or None to let the cells say.
    """
    lines = {text: line for line, text in reversed(cells)}
    distinct = sorted(Cell(line, text) for text, line in lines.items())
    numbers = [c for c in distinct if _NUMBER.fullmatch(c.text)]
    if len(numbers) == len(distinct):
        times = [number.value for number in read_numbers(distinct, delimiter, decimal)]
    elif odd := next((cell for cell in numbers if len(cell.text) != len("20240131")), None):
        raise InputError(f"line {odd.line}: the time {odd.text!r} is a number, and others are not")
    else:
        times = _dates(distinct, dates)
    by_text = {cell.text: time for cell, time in zip(distinct, times, strict=True)}
    return [by_text[text] for _, text in cells]


def read_date(text: str) -> datetime | None:
    """One date that needs no order to be understood. Without a zone it is in UTC."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        if _NUMERIC.fullmatch(text) or not (spelt := _spelt(text)):
            return None
        moment = spelt
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def _dates(cells: list[Cell], order: str | None) -> list[float]:
    readings = [_readings(cell, [order] if order else DATE_ORDERS) for cell in cells]
    possible = list(readings[0])
    for cell, reading in zip(cells, readings, strict=True):
        if not (left := [each for each in possible if each in reading]):
            raise InputError(
                f"line {cell.line}: {cell.text!r} has day and month in another order than the "
                "dates above it; write them all as YYYY-MM-DD"
            )
        possible = left
    columns = {each: [reading[each] for reading in readings] for each in possible}
    spans = {each: max(times) - min(times) for each, times in columns.items()}
    # Days taken for years spread a few weeks over decades.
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
    """By the orders in which the cell is a date."""
    match, found = _NUMERIC.fullmatch(cell.text), {}
    for order in orders:
        text = cell.text
        if match:
            parts = dict(zip(order, map(int, match.group(1, 3, 4)), strict=True))
            year = parts["y"] + (0 if parts["y"] > 99 else 1900 if parts["y"] > 68 else 2000)
            if parts["m"] > 12 or parts["d"] > 31:
                continue
            text = f"{year}-{parts['m']:02}-{parts['d']:02} {match[5] or ''}".strip()
        if moment := read_date(text):
            found[order] = moment.timestamp()
    if not found:
        how = f" in the order {orders[0]}" if len(orders) == 1 else " with a year"
        raise InputError(
            f"line {cell.line}: the time {cell.text[:60]!r} is neither a number nor a date{how}; "
            "--keep-order takes the rows as they come"
        )
    return found


def _spelt(text: str) -> datetime | None:
    from dateutil import parser  # most files have ISO dates

    # The parser fills what is missing from a default: two of them show whether anything is.
    with suppress(ValueError, OverflowError):
        one, two = (
            parser.parse(text[:100], default=datetime(year, month, 1), tzinfos=_zone)
            for year, month in ((2000, 1), (2004, 3))
        )
        return one if one == two and one.timestamp() else None
    return None


def _zone(_name: str | None, offset: int | None) -> int:
    """A zone given by name alone shifts a whole column alike, so it can count as UTC."""
    return offset or 0

"""Reads numbers as spreadsheets write them, with any decimal mark, grouping and unit.

A library such as `locale` must be told the file's locale, which a CSV does not state. Here each
cell is read with a decimal point and with a decimal comma, and the cells that allow only one
reading decide what `1,234` means. If they do not decide it, the file is refused.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from steplab.core.errors import InputError
from steplab.readers.tables import Cell

DECIMALS = ("point", "comma")
_MISSING = re.compile(r"|[-–—?]+|#?n/?a|[+-]?nan|none|null|missing|#[a-z/0]+[!?]", re.IGNORECASE)
_PLAIN = re.compile(r"-?\d+(\.(\d{1,2}|\d{4,}))?", re.ASCII)
_UNIT = re.compile(r"([$€£]?)\s*(.*?[\d.])\s*([^\W\d][^\d]*|[%×$€£])?")


def _number_pattern(mark: str, other: str) -> re.Pattern[str]:
    group = rf"[{other}'’\s]"  # noqa: RUF001
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"
    return re.compile(rf"([+-]?)({grouped}|\d*)(?:[{mark}](\d*))?([eE][+-]?\d+)?")


_PATTERNS = {"point": _number_pattern(".", ","), "comma": _number_pattern(",", ".")}


class Number(NamedTuple):
    value: float
    """NaN for an empty cell, or one such as `n/a`."""
    unit: str = ""


def read_numbers(cells: Sequence[Cell], delimiter: str, decimal: str | None) -> list[Number]:
    """A number for each cell. Raises InputError, with a message that starts at the line number.

    `decimal` is one of DECIMALS, or None to infer it from the cells.
    """
    known: dict[str, Number] = {}
    ambiguous: dict[str, tuple[int, dict[str, Number]]] = {}
    marks_seen: set[str] = set()
    for line, text in cells:
        if text in known or text in ambiguous:
            continue
        readings = _readings(text)
        if decimal:
            readings = {mark: number for mark, number in readings.items() if mark == decimal}
        if not readings:
            how = f" with a decimal {decimal}" if decimal else ""
            raise InputError(f"line {line}: {text[:60]!r} is not a number{how}")
        if len(readings) == 1:
            marks_seen.update(readings)
        if len(readings) == 2 and readings["point"] != readings["comma"]:
            ambiguous[text] = line, readings
        else:
            known[text] = next(iter(readings.values()))
    # In a comma-separated file, 1.234 has a decimal point unless another cell shows otherwise.
    if not marks_seen and delimiter == "," and not any("," in text for text in ambiguous):
        marks_seen = {"point"}
    for text, (line, readings) in ambiguous.items():
        if len(marks_seen) != 1:
            low, high = sorted(number.value for number in readings.values())
            raise InputError(
                f"line {line}: {text!r} is ambiguous: {low:g} or {high:g}; "
                "give --decimal point or --decimal comma"
            )
        known[text] = readings[next(iter(marks_seen))]
    return [known[text] for _, text in cells]


def _readings(text: str) -> dict[str, Number]:
    """The text's value under each decimal mark with which it is a valid number."""
    if _PLAIN.fullmatch(text) and len(text) < 300:
        return dict.fromkeys(DECIMALS[:1] if "." in text else DECIMALS, Number(float(text)))
    if _MISSING.fullmatch(text):
        return dict.fromkeys(DECIMALS, Number(math.nan))
    signed = re.sub(r"^\((.*)\)$", r"-\1", text).replace("−", "-").replace("–", "-")
    if len(text) > 100 or not (parts := _UNIT.fullmatch(signed)):
        return {}
    found = {}
    for mark, form in _PATTERNS.items():
        if (match := form.fullmatch(parts[2])) and (match[2] or match[3]):
            whole = re.sub(r"\D", "", match[2])
            value = float(f"{match[1]}0{whole}.{match[3] or 0}{match[4] or ''}")
            if math.isfinite(value):
                found[mark] = Number(value, parts[1] + (parts[3] or ""))
    return found

"""Numbers as spreadsheets write them. A whole column decides what `1,234` means."""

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


def _form(mark: str, other: str) -> re.Pattern[str]:
    group = rf"[{other}'’\s]"  # noqa: RUF001
    grouped = rf"[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"
    return re.compile(rf"([+-]?)({grouped}|\d*)(?:[{mark}](\d*))?([eE][+-]?\d+)?")


_FORMS = {"point": _form(".", ","), "comma": _form(",", ".")}


class Number(NamedTuple):
    value: float
    """NaN for an empty cell, or one such as `n/a`."""
    unit: str = ""


def read_numbers(cells: Sequence[Cell], delimiter: str, decimal: str | None) -> list[Number]:
    """`decimal` is one of DECIMALS, or None to let the cells say. Errors begin with the line."""
    known: dict[str, Number] = {}
    doubtful: dict[str, tuple[int, dict[str, Number]]] = {}
    seen: set[str] = set()
    for line, text in cells:
        if text in known or text in doubtful:
            continue
        readings = _readings(text)
        if decimal:
            readings = {mark: number for mark, number in readings.items() if mark == decimal}
        if not readings:
            how = f" with a decimal {decimal}" if decimal else ""
            raise InputError(f"line {line}: {text[:60]!r} is not a number{how}")
        if len(readings) == 1:
            seen.update(readings)
        if len(readings) == 2 and readings["point"] != readings["comma"]:
            doubtful[text] = line, readings
        else:
            known[text] = next(iter(readings.values()))
    # Where a comma parts the cells, a bare point is the decimal mark.
    if not seen and delimiter == "," and not any("," in text for text in doubtful):
        seen = {"point"}
    for text, (line, readings) in doubtful.items():
        if len(seen) != 1:
            low, high = sorted(number.value for number in readings.values())
            raise InputError(
                f"line {line}: {text!r} is ambiguous: {low:g} or {high:g}; "
                "give --decimal point or --decimal comma"
            )
        known[text] = readings[next(iter(seen))]
    return [known[text] for _, text in cells]


def _readings(text: str) -> dict[str, Number]:
    """By the decimal marks under which the text is a number."""
    if _PLAIN.fullmatch(text) and len(text) < 300:
        return dict.fromkeys(DECIMALS[:1] if "." in text else DECIMALS, Number(float(text)))
    if _MISSING.fullmatch(text):
        return dict.fromkeys(DECIMALS, Number(math.nan))
    signed = re.sub(r"^\((.*)\)$", r"-\1", text).replace("−", "-").replace("–", "-")
    if len(text) > 100 or not (parts := _UNIT.fullmatch(signed)):
        return {}
    found = {}
    for mark, form in _FORMS.items():
        if (match := form.fullmatch(parts[2])) and (match[2] or match[3]):
            whole = re.sub(r"\D", "", match[2])
            value = float(f"{match[1]}0{whole}.{match[3] or 0}{match[4] or ''}")
            if math.isfinite(value):
                found[mark] = Number(value, parts[1] + (parts[3] or ""))
    return found

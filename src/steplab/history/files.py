"""The level shifts in a CSV of measurements."""

import math
from collections.abc import Sequence
from fnmatch import fnmatchcase

import msgspec

from steplab.history.detection import find_shifts
from steplab.spec.keys import at
from steplab.spec.series_file import Measured


class SeriesChange(msgspec.Struct, frozen=True, kw_only=True):
    series: str
    index: int
    """Of the first row at the new level, from 0 within the series in time order."""
    time: str
    """That row's, as the file has it."""
    before: float
    after: float
    change: float | None
    """As a share of the level before; None where that is zero."""
    kind: str
    """`regression` or `improvement`."""


def changes_in(
    measured: Sequence[Measured], min_effect: float, higher_is_better: Sequence[str]
) -> list[SeriesChange]:
    """`higher_is_better` holds patterns for the names of the series in which a fall is bad."""
    found = []
    for series in measured:
        name = series.name
        higher = any(name == each or fnmatchcase(name, each) for each in higher_is_better)
        with at(name):
            shifts = find_shifts(series.values, min_effect)
        found += [
            SeriesChange(
                series=name,
                index=shift.index,
                time=series.times[shift.index],
                before=shift.before,
                after=shift.after,
                change=shift.change if math.isfinite(shift.change) else None,
                kind="improvement" if (shift.after > shift.before) == higher else "regression",
            )
            for shift in shifts
        ]
    return found

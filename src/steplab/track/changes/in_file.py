"""Finds the steps and drifts in a CSV file of measurements."""

import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import msgspec

from steplab.core.errors import InputError
from steplab.core.keys import at
from steplab.track.changes.detection import MIN_SERIES_LENGTH, Drift, find_changes
from steplab.track.changes.series_file import MeasuredSeries


class SeriesChange(msgspec.Struct, frozen=True, kw_only=True):
    series: str
    index: int
    """The first row that has left the old level, counted from 0 within the series in time order."""
    time: str
    """That row's time, as the file spells it."""
    before: float
    after: float
    change: float | None
    """The relative change: 0.05 is 5% higher. None if the level before is zero."""
    kind: str
    """`regression` or `improvement`."""
    end_index: int | None = None
    end_time: str | None = None
    """The `end_` fields are set for a drift. They give the first row at the new level, or the last
    row if the series is still moving."""


def changes_in(
    measured: Sequence[MeasuredSeries],
    min_effect: float,
    higher_is_better: Sequence[str],
    notice: Callable[[str], None],
) -> list[SeriesChange]:
    """`higher_is_better` holds glob patterns for the series in which a fall is the regression."""
    for pattern in higher_is_better:
        if not any(_matches(series.name, pattern) for series in measured):
            raise InputError(f"--higher-is-better: no series matches {pattern!r}")
    if short := [
        each.name for each in measured if sum(map(math.isfinite, each.values)) < MIN_SERIES_LENGTH
    ]:
        more = f" and {len(short) - 1:,} more" * bool(short[1:])
        notice(
            f"a series needs {MIN_SERIES_LENGTH} values to show a change; "
            f"too short: {short[0]!r}{more}"
        )
    found = []
    for series in measured:
        name = series.name
        higher = any(_matches(name, each) for each in higher_is_better)
        with at(name):
            shifts = find_changes(series.values, min_effect)
        found += [
            SeriesChange(
                series=name,
                index=shift.index,
                time=series.times[shift.index],
                before=shift.before,
                after=shift.after,
                change=shift.change if math.isfinite(shift.change) else None,
                kind="improvement" if (shift.after > shift.before) == higher else "regression",
                end_index=shift.end if isinstance(shift, Drift) else None,
                end_time=series.times[shift.end] if isinstance(shift, Drift) else None,
            )
            for shift in shifts
        ]
    return found


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)

"""The level shifts and drifts in a CSV of measurements."""

import math
from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase

import msgspec

from steplab.core.errors import InputError
from steplab.core.keys import at
from steplab.track.changes.detection import FEWEST, Drift, find_changes
from steplab.track.changes.series_file import MeasuredSeries


class SeriesChange(msgspec.Struct, frozen=True, kw_only=True):
    series: str
    index: int
    """Of the first row that has left the old level, from 0 within the series in time order."""
    time: str
    """That row's, as the file has it."""
    before: float
    after: float
    change: float | None
    """As a share of the level before; None where that is zero."""
    kind: str
    """`regression` or `improvement`."""
    end_index: int | None = None
    end_time: str | None = None
    """Of a drift: the first row at the new level, or the last if the series still moves."""


def changes_in(
    measured: Sequence[MeasuredSeries],
    min_effect: float,
    higher_is_better: Sequence[str],
    notice: Callable[[str], None],
) -> list[SeriesChange]:
    """`higher_is_better` holds patterns for the names of the series in which a fall is bad."""
    for pattern in higher_is_better:
        if not any(_matches(series.name, pattern) for series in measured):
            raise InputError(f"--higher-is-better: no series matches {pattern!r}")
    if short := [each.name for each in measured if sum(map(math.isfinite, each.values)) < FEWEST]:
        more = f" and {len(short) - 1:,} more" * bool(short[1:])
        notice(f"a series of under {FEWEST} values cannot show a change ({short[0]!r}{more})")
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

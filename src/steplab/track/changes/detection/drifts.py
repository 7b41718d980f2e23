"""Finds drifts, which are changes spread over many values, and merges them with the steps."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from steplab.track.changes.detection.evidence import median
from steplab.track.changes.detection.noise import MIN_LEVEL_LENGTH, Floats, without_spikes
from steplab.track.changes.detection.segments import STEP_WINDOW
from steplab.track.changes.detection.shifts import (
    MIN_EFFECT,
    ScaledSeries,
    Shift,
    Values,
    shifts_of,
)
from steplab.track.changes.detection.trends import RampTrend, trends_in

_FEWEST_STAIRS = 3
_LEVEL_WINDOW = 12


@dataclass(frozen=True, kw_only=True)
class Drift(Shift):
    """A gradual change. `index` is the first value that has left the old level, and `before` and
    `after` are fitted levels."""

    end: int
    """The position of the first value at the new level, or of the last value if it still moves."""


def find_changes(values: Values, min_effect: float = MIN_EFFECT) -> list[Shift]:
    """The steps and drifts of values in time order. No change is reported as both."""
    if (series := ScaledSeries.of(values, min_effect)) is None:
        return []
    every = shifts_of(series)
    shifts = {at: shift for at, shift in every.items() if shift.reaches(min_effect)}
    sizes = {at: series.size(shift) for at, shift in every.items()}
    trends = drifts_in(series.scaled, sizes, set(shifts))
    trends = [trend for trend in trends if _drift(series, trend).reaches(min_effect)]
    apart = sorted(set(shifts).difference(*(trend.absorbs for trend in trends)))
    levels = levels_near(series.scaled, apart, trends)
    parts = (
        _drift(series, part) for trend in trends for part in _split_at_opposite_steps(trend, levels)
    )
    found: list[Shift] = [drift for drift in parts if drift.reaches(min_effect)]
    for at in apart:
        shift = shifts[at]
        if at in levels:
            before, after = map(series.level, levels[at])
            shift = replace(shift, before=before, after=after)
        if shift.reaches(min_effect) and shift.change * sizes[at] > 0:
            found.append(shift)
    return sorted(found, key=lambda change: change.index)


def _drift(series: ScaledSeries, trend: RampTrend) -> Drift:
    before, after = series.level(trend.before), series.level(trend.before + trend.size)
    first, last = series.places[[trend.start + 1, trend.end]].tolist()
    return Drift(first, before, after, end=last)


def _split_at_opposite_steps(
    trend: RampTrend, levels: Mapping[int, tuple[float, float]]
) -> list[RampTrend]:
    """Cuts a drift at each step that goes against it.

    Reported as a whole, the drift would end at a level that the series never had.
    """
    inside = {at: pair for at, pair in levels.items() if trend.start + 1 < at < trend.end}
    steps = [after - before for before, after in inside.values()]
    if not steps or any(step * trend.size > 0 for step in steps):
        return [trend]
    starts = [(trend.start, trend.before), *((at, pair[1]) for at, pair in inside.items())]
    last = trend.end, trend.before + trend.size + sum(steps)
    ends = [*((at - 1, pair[0]) for at, pair in inside.items()), last]
    return [
        RampTrend(start, end, before, after - before)
        for (start, before), (end, after) in zip(starts, ends, strict=True)
        if start < end and (after - before) * trend.size > 0
    ]


def levels_near(
    values: Floats, splits: list[int], trends: list[RampTrend]
) -> dict[int, tuple[float, float]]:
    """Measures again the levels around each step near a drift, this time without the drift."""
    levels, edges = {}, [0, *splits, len(values)]
    for start, split, end in zip(edges, splits, edges[2:], strict=False):
        if near := [t for t in trends if t.start - STEP_WINDOW < split < t.end + STEP_WINDOW]:
            places = np.arange(max(start, split - _LEVEL_WINDOW), min(end, split + _LEVEL_WINDOW))
            moved = sum(np.interp(places, (t.start, t.end), (0, t.size)) for t in near)
            rest = values[places] - moved + np.interp(split - 0.5, places, moved)
            levels[split] = median(rest[places < split]), median(rest[places >= split])
    return levels


def drifts_in(values: Floats, steps: Mapping[int, float], reported: set[int]) -> list[RampTrend]:
    """`steps` has the size of every significant step, by position. Those that are too small to be
    `reported` may add up to a drift."""
    values = without_spikes(values)
    trends = trends_in(values, {at: size for at, size in steps.items() if at in reported})
    small = {
        at: size
        for at, size in steps.items()
        if at not in reported and not any(each.start <= at <= each.end + 1 for each in trends)
    }
    return sorted([*trends, *_staircases(values, small)], key=lambda trend: trend.start)


def _staircases(values: Floats, small: Mapping[int, float]) -> Iterator[RampTrend]:
    """Runs of significant steps in one direction, each too small to report by itself."""
    for _, run in groupby(sorted(small), key=lambda at: math.copysign(1, small[at])):
        if len(places := list(run)) >= _FEWEST_STAIRS:
            before = median(values[max(0, places[0] - MIN_LEVEL_LENGTH) : places[0]])
            size = float(np.sum([small[at] for at in places]))
            yield RampTrend(places[0] - 1, places[-1], before, size)

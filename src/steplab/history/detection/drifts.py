"""Changes that are spread over many values."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from steplab.history.detection.evidence import median
from steplab.history.detection.noise import SHORTEST, Floats, without_spikes
from steplab.history.detection.shifts import MIN_EFFECT, Scaled, Shift, Values, shifts_of
from steplab.history.detection.trends import Trend, trends_in

_FEWEST_STAIRS = 3


@dataclass(frozen=True, kw_only=True)
class Drift(Shift):
    """Its `index` is the first value that has left the old level. The levels are fitted."""

    end: int
    """The position of the first value at the new level, or of the last if it still moves."""


def find_changes(values: Values, min_effect: float = MIN_EFFECT) -> list[Shift]:
    """The shifts and drifts of values in time order. Nothing is counted in both."""
    if (series := Scaled.of(values, min_effect)) is None:
        return []
    every = shifts_of(series)
    shifts = {at: shift for at, shift in every.items() if shift.reaches(min_effect)}
    sizes = {at: series.size(shift) for at, shift in every.items()}
    found: list[Shift] = []
    for trend in drifts_in(series.scaled, sizes, set(shifts)):
        before, after = series.level(trend.before), series.level(trend.before + trend.size)
        first, last = series.places[[trend.start + 1, trend.end]].tolist()
        if (drift := Drift(first, before, after, end=last)).reaches(min_effect):
            found.append(drift)
            shifts = {at: shift for at, shift in shifts.items() if at not in trend.absorbs}
    return sorted([*found, *shifts.values()], key=lambda change: change.index)


def drifts_in(values: Floats, steps: Mapping[int, float], reported: set[int]) -> list[Trend]:
    """`steps` has the size of every clear step. Those that are not `reported` may add up."""
    values = without_spikes(values)
    trends = trends_in(values, {at: size for at, size in steps.items() if at in reported})
    small = {
        at: size
        for at, size in steps.items()
        if at not in reported and not any(each.start <= at <= each.end + 1 for each in trends)
    }
    return sorted([*trends, *_stairs(values, small)], key=lambda trend: trend.start)


def _stairs(values: Floats, small: Mapping[int, float]) -> Iterator[Trend]:
    """Clear steps in a row that all go one way, each too small to count by itself."""
    for _, run in groupby(sorted(small), key=lambda at: math.copysign(1, small[at])):
        if len(places := list(run)) >= _FEWEST_STAIRS:
            before = median(values[max(0, places[0] - SHORTEST) : places[0]])
            size = float(np.sum([small[at] for at in places]))
            yield Trend(places[0] - 1, places[-1], before, size)

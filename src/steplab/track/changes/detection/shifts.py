"""Finds steps: shifts of level from one value to the next."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steplab.core.errors import InputError
from steplab.track.changes.detection.evidence import median
from steplab.track.changes.detection.noise import MIN_LEVEL_LENGTH, Floats
from steplab.track.changes.detection.segments import sides, steps_in

MIN_EFFECT = 0.01
MIN_SERIES_LENGTH = 2 * MIN_LEVEL_LENGTH
MAX_VALUES = 1_000_000
_LEVEL_WINDOW = 30

Values = Sequence[float | None] | NDArray[np.float64]


@dataclass(frozen=True)
class Shift:
    index: int
    """The position of the first value at the new level."""
    before: float
    after: float
    """`before` and `after` are medians of up to 30 values on each side, with any drift removed."""
    noise: float = 0.0
    """The standard deviation of one value around these levels, in their unit."""

    @property
    def change(self) -> float:
        """The relative change: 0.05 is 5% higher. Infinite if the level before is zero."""
        step = self.after - self.before
        return step / abs(self.before) if self.before else step and math.copysign(math.inf, step)

    def reaches(self, min_effect: float) -> bool:
        return abs(self.change) >= min_effect * (1 - 1e-9)


@dataclass(frozen=True)
class ScaledSeries:
    """A series with its gaps removed, and scaled to about 1 for the search."""

    places: NDArray[np.intp]
    """Each value's index in the original series."""
    values: Floats
    scaled: Floats
    unit: float
    logs: bool

    @classmethod
    def of(cls, values: Values, min_effect: float) -> "ScaledSeries | None":
        """None if the series is too short or constant. Raises InputError."""
        if not min_effect >= 0:
            raise InputError(f"the minimum effect must be 0 or more, not {min_effect}")
        series = np.asarray(values, dtype=float)
        if series.ndim != 1 or len(series) > MAX_VALUES:
            raise InputError(f"a series must be a flat list of at most {MAX_VALUES:,} numbers")
        places = np.flatnonzero(np.isfinite(series))
        series = series[places]
        if len(series) < MIN_SERIES_LENGTH or series.min() == series.max():
            return None
        # Timing noise is proportional to the level, so its logarithm has a constant variance.
        logs, unit = bool(series.min() > 0), float(np.abs(series).max())
        scaled = np.log(series) - math.log(unit) if logs else series / unit
        return cls(places, series, scaled, unit, logs)

    def level(self, scaled: float) -> float:
        return (math.exp(scaled) if self.logs else scaled) * self.unit

    def size(self, shift: Shift) -> float:
        if self.logs:
            return math.log(shift.after) - math.log(shift.before)
        return shift.after / self.unit - shift.before / self.unit


def find_shifts(values: Values, min_effect: float = MIN_EFFECT) -> list[Shift]:
    """The level shifts of values in time order. None and NaN are gaps, which keep their index.

    A new level needs three values: one or two cannot be told from a spike.
    """
    series = ScaledSeries.of(values, min_effect)
    every = shifts_of(series).values() if series else ()
    return [shift for shift in every if shift.reaches(min_effect)]


def shifts_of(series: ScaledSeries) -> dict[int, Shift]:
    """Every significant step, however small, by its position in `series.values`."""
    scaled, values = series.scaled, series.values
    steps = steps_in(scaled)
    edges = [0, *(step.split for step in steps), len(values)]
    shifts = {}
    for start, step, end in zip(edges, steps, edges[2:], strict=False):
        left, right = sides(scaled if step.slope else values, start, end, step, _LEVEL_WINDOW)
        if step.slope:
            left, right = ((np.exp(s) if series.logs else s) * series.unit for s in (left, right))
        shift = _shift(int(series.places[step.split]), left, right)
        if shift.change * step.size > 0:
            shifts[step.split] = shift
    return shifts


def _shift(index: int, left: Floats, right: Floats) -> Shift:
    before, after = median(left), median(right)
    deviations = np.abs(np.concatenate([left - before, right - after]))
    return Shift(index, before, after, 1.4826 * median(deviations))

"""The detector's entry points."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

MIN_EFFECT = 0.01

Values = Sequence[float | None] | NDArray[np.float64]


@dataclass(frozen=True)
class Shift:
    index: int
    """The position of the first value at the new level."""
    before: float
    after: float
    """The median of the values since the previous shift, and of those until the next."""
    noise: float = 0.0
    """The standard deviation of one value around these levels, in their unit."""

    @property
    def change(self) -> float:
        """As a share of the level before: 0.05 is 5% higher. Infinite from a level of zero."""
        step = self.after - self.before
        return step / abs(self.before) if self.before else math.copysign(math.inf, step)


def find_shifts(values: Values, min_effect: float = MIN_EFFECT) -> list[Shift]:
    """The level shifts of values in time order. None and NaN are gaps, which keep their index.

    A new level needs three values: one or two cannot be told from a spike.
    """
    series = np.asarray(values, dtype=float)
    places = np.flatnonzero(np.isfinite(series))
    series = series[places]
    if len(series) < 6:
        return []
    noise = 1.05 * float(np.median(np.abs(np.diff(series))))
    edges = [0, *_splits(series, 0, len(series), noise), len(series)]
    levels = [float(np.median(series[a:b])) for a, b in zip(edges, edges[1:], strict=False)]
    shifts = [
        Shift(int(places[edge]), before, after, noise)
        for edge, before, after in zip(edges[1:], levels, levels[1:], strict=False)
    ]
    return [shift for shift in shifts if abs(shift.change) >= min_effect]


def find_all_shifts(series: Iterable[Values], min_effect: float = MIN_EFFECT) -> list[list[Shift]]:
    """`find_shifts` of each series, which may differ in length."""
    return [find_shifts(values, min_effect) for values in series]


def _splits(series: NDArray[np.float64], start: int, end: int, noise: float) -> list[int]:
    count = end - start
    if count < 6:
        return []
    part = np.pad(series[start:end], 1, mode="reflect")
    part = np.median([part[:-2], part[1:-1], part[2:]], axis=0)
    left = np.arange(3, count - 2)
    sums = np.cumsum(part - part.mean())[left - 1]
    gains = sums**2 * count / (left * (count - left))
    if gains.max() <= 30 * noise**2 + 1e-18 * part[0] ** 2:
        return []
    split = start + int(left[gains.argmax()])
    return [*_splits(series, start, split, noise), split, *_splits(series, split, end, noise)]

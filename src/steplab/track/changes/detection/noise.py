"""What a series does between its shifts: spikes, scatter, and memory of the value before."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

SHORTEST = 3
"""The fewest values that make a level. One or two cannot be told from a spike."""

_SPIKE = 3.0
"""In standard deviations from the running median."""
_MOST_MEMORY = 0.9
_CHOSEN_EDGE = 6.5
"""What a fitted segment takes out of the autocorrelation, times the length of the series."""
_FULL_SEGMENT = 10
_FLOOR = 1e-9
"""Values are scaled to about 1, so this is above rounding and below any real noise."""


@dataclass(frozen=True)
class Noise:
    """First-order autoregression: each deviation is `memory` times the last, plus a shock."""

    shock: float
    """The variance of the shocks."""
    memory: float
    freedom: int

    @property
    def variance(self) -> float:
        return self.shock / (1 - self.memory**2)


def without_spikes(values: Floats) -> Floats:
    """A value far from its neighbours' median becomes that median, which keeps an edge sharp."""
    middle = running_median(values, 2 * SHORTEST - 1)
    return np.where(np.abs(values - middle) > _SPIKE * scatter(values), middle, values)


def rough_noise(values: Floats) -> Noise:
    """Before any shift is known. It errs low, so that no shift is missed for it."""
    limit = _SPIKE * scatter(values)
    return _noise(np.clip(values - running_median(values, 21), -limit, limit), [])


def noise_around(values: Floats, fitted: Floats, edges: list[int]) -> Noise:
    residuals = values - fitted
    # A stormy stretch must not deafen the quiet ones: each test also looks at its own scatter.
    limit = 4 * _quantile(np.abs(residuals), 0.75) / 1.15
    return _noise(np.clip(residuals, -limit, limit), np.diff(edges).tolist())


def fitted_lines(values: Floats, edges: list[int]) -> Floats:
    """The least-squares line of each segment, so that drift is not counted as noise."""
    starts, sizes = edges[:-1], np.diff(edges)
    time = np.arange(len(values)) - np.repeat(starts + (sizes - 1) / 2, sizes)
    levels = np.add.reduceat(values, starts) / sizes
    slopes = np.add.reduceat(values * time, starts) / (sizes * (sizes**2.0 - 1) / 12)
    return np.repeat(levels, sizes) + np.repeat(slopes, sizes) * time


def _noise(residuals: Floats, sizes: list[int]) -> Noise:
    count, power = len(residuals), float(residuals @ residuals)
    freedom = max(2, count - 2 * len(sizes))
    seen = float(residuals[1:] @ residuals[:-1]) / power if power else 0.0
    # Edges go where the noise happened to wander, which hides part of its memory.
    segments = sum(min(1.0, size / _FULL_SEGMENT) for size in sizes)
    hidden = _CHOSEN_EDGE * segments / count * (0.4 + max(seen, 0))
    memory = min(max(seen + hidden, 0.0), _MOST_MEMORY)
    shock = power * (1 + memory**2 - 2 * memory * seen) / freedom
    return Noise(max(shock, _FLOOR**2), memory, freedom)


def scatter(values: Floats) -> float:
    """A standard deviation from the differences, which a shift barely touches.

    The upper quartile, and not the median, so that a series with two modes counts as noisy.
    """
    return _quantile(np.abs(values[1:] - values[:-1]), 0.75) / (1.15 * math.sqrt(2))


def _quantile(values: Floats, share: float) -> float:
    rank = int(share * (len(values) - 1))
    return float(np.partition(values, rank)[rank])


def running_median(values: Floats, width: int) -> Floats:
    """Near the ends the window stays inside the series."""
    width = min(width, len(values))
    starts = np.clip(np.arange(len(values)) - width // 2, 0, len(values) - width)
    return np.sort(values[starts[:, None] + np.arange(width)], axis=1)[:, width // 2]

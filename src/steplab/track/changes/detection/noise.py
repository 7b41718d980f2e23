"""Models the noise between steps: its spikes, its variance and its autocorrelation."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

MIN_LEVEL_LENGTH = 3
"""The fewest values that make a level. One or two cannot be told from a spike."""

_SPIKE_SIGMAS = 3.0
"""A value is a spike if it is this many standard deviations from the running median."""
_MAX_AUTOCORRELATION = 0.9
_SEGMENT_BIAS = 6.5
"""Each fitted segment lowers the measured autocorrelation by about this, over the series'
length."""
_FULL_SEGMENT = 10
_FLOOR = 1e-9
"""Values are scaled to about 1, so this is above rounding and below any real noise."""


@dataclass(frozen=True)
class Noise:
    """First-order autoregression: each residual is `autocorrelation` times the previous one, plus
    an independent shock."""

    shock_variance: float
    autocorrelation: float
    degrees_of_freedom: int

    @property
    def variance(self) -> float:
        return self.shock_variance / (1 - self.autocorrelation**2)


def without_spikes(values: Floats) -> Floats:
    """Replaces each spike with its neighbours' median. Unlike smoothing, this keeps a step
    sharp."""
    middle = running_median(values, 2 * MIN_LEVEL_LENGTH - 1)
    return np.where(np.abs(values - middle) > _SPIKE_SIGMAS * scatter(values), middle, values)


def rough_noise(values: Floats) -> Noise:
    """A first estimate, before any step is known. It errs low, so that no step is missed."""
    limit = _SPIKE_SIGMAS * scatter(values)
    return _noise(np.clip(values - running_median(values, 21), -limit, limit), [])


def noise_around(values: Floats, fitted: Floats, edges: list[int]) -> Noise:
    residuals = values - fitted
    # Clip, so that one noisy segment does not hide steps elsewhere. Tests also use local noise.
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
    degrees_of_freedom = max(2, count - 2 * len(sizes))
    seen = float(residuals[1:] @ residuals[:-1]) / power if power else 0.0
    # Edges are put where the noise happened to wander, which hides some of its autocorrelation.
    segments = sum(min(1.0, size / _FULL_SEGMENT) for size in sizes)
    hidden = _SEGMENT_BIAS * segments / count * (0.4 + max(seen, 0))
    autocorrelation = min(max(seen + hidden, 0.0), _MAX_AUTOCORRELATION)
    shock_variance = (
        power * (1 + autocorrelation**2 - 2 * autocorrelation * seen) / degrees_of_freedom
    )
    return Noise(max(shock_variance, _FLOOR**2), autocorrelation, degrees_of_freedom)


def scatter(values: Floats) -> float:
    """Estimates the standard deviation from neighbours' differences, which a step barely affects.

    It uses their upper quartile and not their median, so that a series with two modes counts as
    noisy.
    """
    return _quantile(np.abs(values[1:] - values[:-1]), 0.75) / (1.15 * math.sqrt(2))


def _quantile(values: Floats, share: float) -> float:
    rank = int(share * (len(values) - 1))
    return float(np.partition(values, rank)[rank])


def running_median(values: Floats, width: int) -> Floats:
    """Near the ends, the window is moved to stay inside the series."""
    width = min(width, len(values))
    starts = np.clip(np.arange(len(values)) - width // 2, 0, len(values) - width)
    return np.sort(values[starts[:, None] + np.arange(width)], axis=1)[:, width // 2]

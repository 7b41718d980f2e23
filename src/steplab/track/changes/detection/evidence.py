"""How strongly a stretch of values speaks for one step, against noise, drift and spikes.

Evidence is twice the logarithm of a likelihood ratio: about the square of a z-score.
"""

import math
from dataclasses import dataclass

import numpy as np

from steplab.track.changes.detection.noise import SHORTEST, Floats, Noise

_DRIFT_COSTS = np.array([0.0, 10.0, 17.0, 24.0])
"""The evidence that a drift must earn, by the degree of its polynomial.

A line needs less than a step, which also chooses its place.
"""
_ROUNDING = 1e-12


@dataclass(frozen=True)
class StepEvidence:
    split: int
    size: float
    slope: float
    """Of the drift beneath the step; zero unless that fits clearly better."""
    evidence: float


def best_step(values: Floats, noise: Noise) -> StepEvidence:
    """The best step on any drift, against the best drift alone.

    These are generalised least-squares fits. A step's products with the other columns come from
    one running sum for all places at once.
    """
    count, memory = len(values), noise.memory
    drifts, rest = _drifts(count, memory), _whitened(values - values[0], memory)
    columns = np.vstack([drifts, rest])
    tails = np.cumsum(columns[:, ::-1], axis=1)[:, ::-1]
    products = (memory * columns + (1 - memory) * tails)[:, SHORTEST : count - SHORTEST + 1]
    later = np.arange(count - SHORTEST - 1, SHORTEST - 2, -1)
    trends = drifts @ rest
    # A row for each degree of drift, a column for each place.
    net = products[-1] - np.cumsum(products[:-1] * trends[:, None], axis=0)
    norms = 1 + (1 - memory) ** 2 * later - np.cumsum(products[:-1] ** 2, axis=0)
    alone = np.cumsum(trends**2)
    gains = net**2 / norms + alone[:, None]
    total = rest @ rest
    shock = max(noise.shock, (total - gains[1].max()) / (count - 3), _ROUNDING * total)
    degree, evidence = _contest(gains.max(axis=1) / shock, alone / shock, noise)
    at = int(gains[degree].argmax())
    size = float(net[degree, at] / norms[degree, at])
    slope = _slope(values, at + SHORTEST, size) if degree else 0.0
    return StepEvidence(at + SHORTEST, size, slope, evidence)


def of_both(values: Floats, splits: tuple[int, int], noise: Noise) -> float:
    """The evidence for two steps together. Each half of a ramp or a swell can look like a step."""
    count, memory = len(values), noise.memory
    drifts, rest = _drifts(count, memory), _whitened(values - values[0], memory)
    steps = _whitened((np.arange(count) >= np.array(splits)[:, None]).astype(float), memory)
    both = _orthonormal(np.vstack([steps, drifts]))
    stepped = np.cumsum((both @ rest) ** 2)[2:] / noise.shock
    alone = np.cumsum((drifts @ rest) ** 2) / noise.shock
    return _contest(stepped, alone, noise)[1]


def against_spikes(left: Floats, right: Floats, size: float, residuals: Floats) -> float:
    """The evidence that the shorter side is more than a run of spikes, or of a second mode.

    `residuals` are the whole series' raw deviations, sorted: they say how often a single value
    strays as far as this step.
    """
    short, long, size = (right, left, size) if len(right) <= len(left) else (left, right, -size)
    level, evidence = median(long), 0.0
    if np.count_nonzero((short - level) / size > 0.25) < SHORTEST:
        return 0.0
    # Values count when they are past halfway, or, spikes being of all sizes, near the new level.
    for far in (math.inf, 1.5):
        low, high = sorted((size / 2, size * far))
        hits, strays = (_between(side - level, low, high) for side in (short, long))
        first, last = residuals.searchsorted((low, high))
        share = max(strays / len(long), (last - first) / len(residuals))
        evidence = max(evidence, -2 * hits * math.log(max(share, 1e-9)))
    return evidence


def median(values: Floats) -> float:
    """numpy's own takes ten times as long on a few values."""
    ordered = np.sort(values)
    return float(ordered[len(values) // 2] / 2 + ordered[(len(values) - 1) // 2] / 2)


def _between(values: Floats, low: float, high: float) -> int:
    return int(np.count_nonzero((low < values) & (values < high)))


def _contest(stepped: Floats, alone: Floats, noise: Noise) -> tuple[int, float]:
    """From what each fit explains, by degree: the best degree with steps, and their evidence."""
    unexplained = np.maximum(stepped[-1] - np.array([stepped, alone]), 0)
    # The noise is itself an estimate, which a worse fit would raise: Student's t, not a z-score.
    costs = noise.freedom * np.log1p(unexplained / noise.freedom) + _DRIFT_COSTS
    return int(costs[0].argmin()), float(costs[1].min() - costs[0].min())


def _slope(values: Floats, split: int, size: float) -> float:
    time = np.arange(len(values)) - (len(values) - 1) / 2
    return float((values @ time - size * time[split:].sum()) / (time @ time))


def _drifts(count: int, memory: float) -> Floats:
    time = np.arange(count) * (2 / count) - 1
    return _orthonormal(_whitened(np.vander(time, len(_DRIFT_COSTS), increasing=True).T, memory))


def _orthonormal(rows: Floats) -> Floats:
    return np.linalg.qr(rows.T)[0].T


def _whitened(rows: Floats, memory: float) -> Floats:
    """What is left of each value once the one before is known."""
    white = rows.copy()
    white[..., 1:] -= memory * rows[..., :-1]
    white[..., 0] *= math.sqrt(1 - memory**2)
    return white

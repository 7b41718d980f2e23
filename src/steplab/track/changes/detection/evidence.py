"""Scores how well a step explains some values, compared with noise, drift or spikes.

Evidence is twice the logarithm of a likelihood ratio, which is about the square of a z-score.
"""

import math
from dataclasses import dataclass

import numpy as np

from steplab.track.changes.detection.noise import MIN_LEVEL_LENGTH, Floats, Noise

_DRIFT_COSTS = np.array([0.0, 10.0, 17.0, 24.0])
"""The penalty for fitting a drift, by the degree of its polynomial.

A line's penalty is below the evidence that a step needs, as a step also gets to pick its position.
"""
_ROUNDING = 1e-12


@dataclass(frozen=True)
class StepEvidence:
    split: int
    size: float
    slope: float
    """The slope of the drift under the step. Zero unless a drift clearly improves the fit."""
    evidence: float


def best_step(values: Floats, noise: Noise) -> StepEvidence:
    """Compares the best fit of a step plus a drift with the best fit of a drift alone.

    The fits are generalised least squares. One running sum gives the step's products with the other
    columns for all positions at once.
    """
    count, autocorrelation = len(values), noise.autocorrelation
    drifts, rest = _drifts(count, autocorrelation), _whitened(values - values[0], autocorrelation)
    columns = np.vstack([drifts, rest])
    tails = np.cumsum(columns[:, ::-1], axis=1)[:, ::-1]
    products = (autocorrelation * columns + (1 - autocorrelation) * tails)[
        :, MIN_LEVEL_LENGTH : count - MIN_LEVEL_LENGTH + 1
    ]
    later = np.arange(count - MIN_LEVEL_LENGTH - 1, MIN_LEVEL_LENGTH - 2, -1)
    trends = drifts @ rest
    # A row for each degree of drift, a column for each place.
    net = products[-1] - np.cumsum(products[:-1] * trends[:, None], axis=0)
    norms = 1 + (1 - autocorrelation) ** 2 * later - np.cumsum(products[:-1] ** 2, axis=0)
    alone = np.cumsum(trends**2)
    gains = net**2 / norms + alone[:, None]
    total = rest @ rest
    shock_variance = max(
        noise.shock_variance, (total - gains[1].max()) / (count - 3), _ROUNDING * total
    )
    degree, evidence = _compare_fits(
        gains.max(axis=1) / shock_variance, alone / shock_variance, noise
    )
    at = int(gains[degree].argmax())
    size = float(net[degree, at] / norms[degree, at])
    slope = _slope(values, at + MIN_LEVEL_LENGTH, size) if degree else 0.0
    return StepEvidence(at + MIN_LEVEL_LENGTH, size, slope, evidence)


def evidence_for_pair(values: Floats, splits: tuple[int, int], noise: Noise) -> float:
    """The evidence for two steps together. Each side of a ramp or a hump can look like a step."""
    count, autocorrelation = len(values), noise.autocorrelation
    drifts, rest = _drifts(count, autocorrelation), _whitened(values - values[0], autocorrelation)
    steps = _whitened(
        (np.arange(count) >= np.array(splits)[:, None]).astype(float), autocorrelation
    )
    both = _orthonormal(np.vstack([steps, drifts]))
    stepped = np.cumsum((both @ rest) ** 2)[2:] / noise.shock_variance
    alone = np.cumsum((drifts @ rest) ** 2) / noise.shock_variance
    return _compare_fits(stepped, alone, noise)[1]


def evidence_against_spikes(left: Floats, right: Floats, size: float, residuals: Floats) -> float:
    """The evidence that the step's shorter side is not just a run of spikes or a second mode.

    `residuals` are the sorted raw residuals of the whole series. They show how often a single value
    is off by as much as this step.
    """
    short, long, size = (right, left, size) if len(right) <= len(left) else (left, right, -size)
    level, evidence = median(long), 0.0
    if np.count_nonzero((short - level) / size > 0.25) < MIN_LEVEL_LENGTH:
        return 0.0
    # Count the values past halfway. Spikes have all sizes, so also count just those near the level.
    for far in (math.inf, 1.5):
        low, high = sorted((size / 2, size * far))
        hits, outliers = (_between(side - level, low, high) for side in (short, long))
        first, last = residuals.searchsorted((low, high))
        share = max(outliers / len(long), (last - first) / len(residuals))
        evidence = max(evidence, -2 * hits * math.log(max(share, 1e-9)))
    return evidence


def median(values: Floats) -> float:
    """Ten times as fast as `np.median` on a few values."""
    ordered = np.sort(values)
    return float(ordered[len(values) // 2] / 2 + ordered[(len(values) - 1) // 2] / 2)


def _between(values: Floats, low: float, high: float) -> int:
    return int(np.count_nonzero((low < values) & (values < high)))


def _compare_fits(stepped: Floats, alone: Floats, noise: Noise) -> tuple[int, float]:
    """Takes what each degree of drift explains with and without steps. Returns the best degree with
    steps, and the evidence for the steps."""
    unexplained = np.maximum(stepped[-1] - np.array([stepped, alone]), 0)
    # The noise is itself estimated, and a worse fit would raise it, so use Student's t.
    costs = (
        noise.degrees_of_freedom * np.log1p(unexplained / noise.degrees_of_freedom) + _DRIFT_COSTS
    )
    return int(costs[0].argmin()), float(costs[1].min() - costs[0].min())


def _slope(values: Floats, split: int, size: float) -> float:
    time = np.arange(len(values)) - (len(values) - 1) / 2
    return float((values @ time - size * time[split:].sum()) / (time @ time))


def _drifts(count: int, autocorrelation: float) -> Floats:
    time = np.arange(count) * (2 / count) - 1
    return _orthonormal(
        _whitened(np.vander(time, len(_DRIFT_COSTS), increasing=True).T, autocorrelation)
    )


def _orthonormal(rows: Floats) -> Floats:
    return np.linalg.qr(rows.T)[0].T


def _whitened(rows: Floats, autocorrelation: float) -> Floats:
    """Removes the autocorrelation: subtracts from each value what the one before predicts."""
    white = rows.copy()
    white[..., 1:] -= autocorrelation * rows[..., :-1]
    white[..., 0] *= math.sqrt(1 - autocorrelation**2)
    return white

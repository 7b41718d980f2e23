"""Fits ramps to a series. A ramp is a stretch over which the level moves in a straight line.

The noise may be autocorrelated, and may include a random walk. After a discrete cosine transform
the terms of such noise are nearly independent, so each fit is weighted least squares.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from steplab.track.changes.detection.noise import Floats

Ramp = tuple[int, int]
"""The last position at the old level, and the first at the new."""

SHORTEST_RAMP = 5
MARGIN = 7
"""A ramp starts at least this far from the series' end, and ends at least this far from its start.
Anything closer could be a few spikes."""

_AUTOCORRELATIONS = (0.0, 0.3, 0.6, 0.8)
_WALKS = (0.0, 0.003, 0.015, 0.06, 0.25, 1.0, 4.0, 100.0)
"""The variance of the random walk's steps, relative to that of the autoregression's shocks."""
_NOISES = list(product(_AUTOCORRELATIONS, _WALKS))
_SLIGHT_WALK = 0.015
_KNOTS = 26
_REACHES = (1, 2, 4, 7, 12, 20)
_FLOOR = 1e-18


@dataclass(frozen=True)
class Fit:
    splits: tuple[int, ...]
    ramps: tuple[Ramp, ...]
    sizes: Floats
    """The sizes of the steps, followed by those of the ramps."""
    cost: float
    """Minus twice the log-likelihood, under the noise model that suits the fit best."""
    autocorrelation: float
    """That of the chosen noise model, or 1 for a random walk."""
    residuals: Floats
    """After the cosine transform, with a row for each noise model."""

    @property
    def rises(self) -> Floats:
        return self.sizes[len(self.splits) :]

    def levels(self, count: int) -> Floats:
        """The fitted level at each position, relative to the first."""
        return self.sizes @ _columns(self.splits, self.ramps, count)


class RampFitter:
    def __init__(self, values: Floats) -> None:
        self._count = len(values)
        self._weights, self._costs = _noises(self._count)
        self._terms = _cosine_terms(values)

    def fit(self, splits: Sequence[int], ramps: Sequence[Ramp]) -> Fit:
        columns = _cosine_terms(_columns(splits, ramps, self._count))
        weighted = self._weights[:, None, :] * columns
        gram = weighted @ columns.T + 1e-12 * np.eye(len(columns))
        sizes = np.linalg.solve(gram, (weighted @ self._terms)[..., None])[..., 0]
        residuals = self._terms - sizes @ columns
        costs = self._cost((self._weights * residuals**2).sum(axis=1))
        best = int(costs.argmin())
        autocorrelation, walk = _NOISES[best]
        autocorrelation = 1.0 if walk > _SLIGHT_WALK else autocorrelation
        return Fit(
            tuple(splits), tuple(ramps), sizes[best], float(costs[best]), autocorrelation, residuals
        )

    def with_another(self, fit: Fit, across: int | None = None) -> Fit:
        """Adds the ramp that explains most of the residuals. It must span `across`, if given."""
        if across is None:
            ramps, terms, norms = _grid(self._count)
        else:
            ends = product(_REACHES, _REACHES)
            ramps = _allowed([(across - a, across + b) for a, b in ends], self._count)
            terms, norms = _terms_and_norms(ramps, self._count)
        added = [ramps[self._best(fit.residuals, terms, norms)]] if ramps else []
        return self.fit(fit.splits, [*fit.ramps, *added])

    def refined(self, fit: Fit) -> Fit:
        """Moves the ends of each ramp to the best positions nearby."""
        reach = math.ceil(self._count / _KNOTS)
        moves = sorted({0, *(sign * max(1, reach >> n) for n in range(4) for sign in (-1, 1))})
        for number in [*reversed(range(len(fit.ramps)))] * 2:
            (start, end), rise = fit.ramps[number], fit.rises[number]
            near = _allowed([(start + a, end + b) for a, b in product(moves, moves)], self._count)
            terms, norms = _terms_and_norms(near, self._count)
            left = fit.residuals + rise * terms[near.index((start, end))]
            best = near[self._best(left, terms, norms)]
            if best != (start, end):
                moved = self.fit(fit.splits, [*fit.ramps[:number], best, *fit.ramps[number + 1 :]])
                fit = moved if moved.cost < fit.cost else fit
        return fit

    def _best(self, residuals: Floats, terms: Floats, norms: Floats) -> int:
        weighted = self._weights * residuals
        gains = (terms @ weighted.T) ** 2 / norms
        noise = self._cost((weighted * residuals).sum(axis=1) - gains.max(axis=0)).argmin()
        return int(gains[:, noise].argmax())

    def _cost(self, squares: Floats) -> Floats:
        return (self._count - 1) * np.log(np.maximum(squares, _FLOOR)) + self._costs


def shapes(ramps: Sequence[Ramp], count: int) -> Floats:
    """A row for each ramp, which goes from 0 to 1."""
    starts, ends = np.array(ramps, dtype=float).reshape(-1, 2).T[..., None]
    return np.clip((np.arange(count) - starts) / (ends - starts), 0, 1)


def _columns(splits: Sequence[int], ramps: Sequence[Ramp], count: int) -> Floats:
    return shapes([*((at - 1, at) for at in splits), *ramps], count)


def _cosine_terms(rows: Floats) -> Floats:
    """The discrete cosine transform without its constant term, so that the mean does not matter.

    `scipy.fft` has one, but is slow to import.
    """
    count = rows.shape[-1]
    turns = np.exp(-0.5j * np.pi * np.arange(1, count) / count) * math.sqrt(2 / count)
    return (np.fft.rfft(rows, 2 * count)[..., 1:count] * turns).real


@lru_cache(maxsize=16)
def _noises(count: int) -> tuple[Floats, Floats]:
    """For each noise model, the inverse variance of each term, and the sum of log variances."""
    cosines = np.cos(np.pi * np.arange(1, count) / count)
    autocorrelation, walk = np.array(_NOISES).T[..., None]
    variances = 1 / (1 + autocorrelation**2 - 2 * autocorrelation * cosines) + walk / (
        2 - 2 * cosines
    )
    return 1 / variances, np.log(variances).sum(axis=1)


@lru_cache(maxsize=16)
def _grid(count: int) -> tuple[list[Ramp], Floats, Floats]:
    """Candidate ramps of every length and position, on a coarse grid."""
    knots = np.unique(np.linspace(0, count - 1, _KNOTS).round().astype(int)).tolist()
    ramps = _allowed(list(product(knots, knots)), count)
    return ramps, *_terms_and_norms(ramps, count)


def _terms_and_norms(ramps: list[Ramp], count: int) -> tuple[Floats, Floats]:
    terms = _cosine_terms(shapes(ramps, count))
    return terms, terms**2 @ _noises(count)[0].T


def _allowed(ramps: list[Ramp], count: int) -> list[Ramp]:
    return [
        (start, end)
        for start, end in ramps
        if 0 <= start < count - MARGIN and MARGIN <= end < count and end - start >= SHORTEST_RAMP
    ]

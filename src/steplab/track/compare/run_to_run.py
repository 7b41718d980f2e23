"""How far apart two runs of an unchanged case may lie.

Runs are not alternated, so their own intervals say little. The case's other runs say more: each
is taken as a residual from the level that it belongs to. Everything here is in logarithms.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steplab.track.changes.detection import find_shifts
from steplab.track.history.series import Floats

_FEWEST = 4
"""Degrees of freedom. With fewer, the assumed drift stands."""
_MOST = 12  # however long the history: timings have heavier tails than a Gaussian
_WINDOW = 60


class RunToRunVariation(NamedTuple):
    reach: float
    """Half the interval for the difference of two runs."""
    runs: int
    """How many other runs it rests on. With 0 it is the assumed one."""


def drift(values: Floats, pair: Sequence[int], assumed: float, cases: int) -> RunToRunVariation:
    """`pair` has the places of the compared runs. The reach holds for all `cases` together."""
    from scipy.special import stdtrit  # slow to import

    residuals, levels = _residuals(values, pair)
    freedom = len(residuals) - levels
    if freedom < _FEWEST:
        return RunToRunVariation(assumed, 0)
    power = float(residuals @ residuals)
    # Neighbours that are alike have shown less of the range than their number suggests.
    likeness = max(0.0, float(residuals[1:] @ residuals[:-1]) / power) if power else 0.0
    worth = min(_MOST, max(_FEWEST, freedom * (1 - likeness) / (1 + likeness)))
    error = math.sqrt(2 * power / freedom)
    alone, together = (float(stdtrit(worth, 1 - 0.025 / n)) * error for n in (1, cases))
    apart = np.abs(residuals[:, None] - residuals)
    seen = float(np.quantile(apart, 1 - 0.05 / cases))  # rare spikes hardly show in a variance
    return RunToRunVariation(max(min(together, max(alone, assumed)), seen), len(residuals))


def _residuals(values: Floats, pair: Sequence[int]) -> tuple[Floats, int]:
    """Of the other runs near the pair, with the number of levels that they are measured from."""
    columns = np.flatnonzero(values > 0)
    logs = np.log(values[columns])
    own = np.flatnonzero(np.isin(columns, pair))
    near = np.abs(np.arange(len(logs))[:, None] - (own if own.size else [len(logs)])).min(axis=1)
    wanted = (near > 0) & (near <= _WINDOW)
    splits = [shift.index for shift in find_shifts(values[columns])]
    parts = []
    for level in np.split(np.arange(len(logs)), splits):
        others = level[wanted[level] & ~_with_pair(logs, level, own)]
        if len(others) > 1:
            parts.append(logs[others] - logs[others].mean())
    return np.concatenate(parts) if parts else np.empty(0), len(parts)


def _with_pair(logs: Floats, level: np.ndarray, own: np.ndarray) -> np.ndarray:
    """Marks the neighbour of a compared run if the two make a level that is too new to detect."""
    marked = np.zeros(len(level), dtype=bool)
    if len(level) > 2 * _FEWEST:
        off = logs[level] - np.median(logs[level])
        far = np.abs(off) > 8 * np.median(np.abs(off))
        for at in np.flatnonzero(np.isin(level, own) & far):
            marked |= (np.abs(level - level[at]) <= 2) & (np.abs(off - off[at]) < abs(off[at]) / 2)
    return marked

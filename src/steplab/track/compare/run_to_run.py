"""Estimates how much two runs of an unchanged case can differ.

Two stored runs were not timed in alternation, so their own intervals are far too narrow. This uses
the case's other runs, each as a residual from its level. All values are logarithms.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from steplab.track.changes.detection import find_shifts
from steplab.track.history.series import Floats

_MIN_FREEDOM = 4
"""With fewer degrees of freedom, the assumed variation is used."""
_MAX_FREEDOM = 12
"""The cap for a long history, because timings have heavier tails than a Gaussian."""
_WINDOW = 60


class RunToRunVariation(NamedTuple):
    half_width: float
    """Half the width of the interval for the difference of two runs."""
    runs: int
    """How many other runs it is estimated from. With 0, it is the assumed value."""


def run_to_run_variation(
    values: Floats, pair: Sequence[int], assumed: float, cases: int
) -> RunToRunVariation:
    """`pair` has the indexes of the compared runs. The interval holds for all `cases` together."""
    from scipy.special import stdtrit  # slow to import

    residuals, levels = _residuals(values, pair)
    freedom = len(residuals) - levels
    if freedom < _MIN_FREEDOM:
        return RunToRunVariation(assumed, 0)
    power = float(residuals @ residuals)
    # Autocorrelated runs carry less information than as many independent ones.
    autocorrelation = max(0.0, float(residuals[1:] @ residuals[:-1]) / power) if power else 0.0
    effective_freedom = min(
        _MAX_FREEDOM, max(_MIN_FREEDOM, freedom * (1 - autocorrelation) / (1 + autocorrelation))
    )
    error = math.sqrt(2 * power / freedom)
    alone, together = (float(stdtrit(effective_freedom, 1 - 0.025 / n)) * error for n in (1, cases))
    apart = np.abs(residuals[:, None] - residuals)
    seen = float(np.quantile(apart, 1 - 0.05 / cases))  # rare spikes hardly show in a variance
    return RunToRunVariation(max(min(together, max(alone, assumed)), seen), len(residuals))


def _residuals(values: Floats, pair: Sequence[int]) -> tuple[Floats, int]:
    """The residuals of the other runs near the pair, and the number of levels that they have."""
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
    """Marks runs that share a new level with a compared run, too recent for the detector to
    find."""
    marked = np.zeros(len(level), dtype=bool)
    if len(level) > 2 * _MIN_FREEDOM:
        off = logs[level] - np.median(logs[level])
        far = np.abs(off) > 8 * np.median(np.abs(off))
        for at in np.flatnonzero(np.isin(level, own) & far):
            marked |= (np.abs(level - level[at]) <= 2) & (np.abs(off - off[at]) < abs(off[at]) / 2)
    return marked

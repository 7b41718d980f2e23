"""Finds costs that come every Nth step.

The steps whose numbers leave the same remainder modulo N form a period if they rank among the
slowest (or the fastest) more often than chance explains. A rank test is used so that one very long
stall counts no more than a short one. Steps are numbered within their process, so samples from
several launches can be pooled.
"""

import math
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from steplab.core import stats

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

MIN_REPEATS = 3
_TRY_ALL_PERIODS_UP_TO = 32
_MAX_COMPARED = 12
_CERTAIN, _LIKELY = math.log(1e-4), math.log(0.05)
_MIN_DEVIATIONS = 5  # how far a period that is only likely must stand out from the noise


@dataclass(frozen=True)
class Period:
    every: int
    remainder: int
    excess: stats.Estimate
    """How much longer one of its steps takes than the other steps."""

    def includes(self, numbers: Ints) -> NDArray[np.bool_]:
        return numbers % self.every == self.remainder

    @property
    def per_step(self) -> stats.Estimate:
        ends = self.excess.value, self.excess.low, self.excess.high
        return stats.Estimate(*(end / self.every for end in ends))


def strongest(numbers: Ints, times: Floats, least: float) -> Period | None:
    """The period that explains the most time, among those that change the mean step by at least
    `least` seconds."""
    distinct, usual = _by_number(numbers, times)
    found = sorted(each for sign in (1, -1) for each in _candidates(distinct, sign * usual))
    best, most = None, 0.0
    for log_p, every, remainder in found[:_MAX_COMPARED]:
        if log_p > _LIKELY:
            break
        own = numbers % every == remainder
        others = times[~own]
        excess = times[own] - np.median(others)
        size = float(np.median(excess))
        noise = 1.4826 * float(np.median(np.abs(others - np.median(others))))
        # Half of the true period also ranks high, but only every second step of it is slow.
        explained = float(np.abs(excess).sum() - np.abs(excess - size).sum())
        is_clear = log_p < _CERTAIN or abs(size) > _MIN_DEVIATIONS * noise
        is_even = explained > abs(size) * len(excess) / 4
        if is_clear and is_even and abs(size) / every >= least and explained > most:
            best, most = (every, remainder, excess), explained
    return None if best is None else Period(*best[:2], typical(best[2]))


def typical(values: Floats) -> stats.Estimate:
    """The median and its interval. With too few values for that, Student's t gives the interval."""
    if len(values) >= stats.FEWEST_FOR_INTERVAL:
        return stats.median(values.tolist())
    middle = float(np.median(values))
    half = stats.t_quantile(len(values) - 1) * float(values.std(ddof=1)) / math.sqrt(len(values))
    return stats.Estimate(middle, middle - half, middle + half)


def _by_number(numbers: Ints, times: Floats) -> tuple[Ints, Floats]:
    """The median time for each step number. A slow step 25 in each of four processes is one piece
    of evidence, not four."""
    order = np.lexsort((times, numbers))
    distinct, starts, counts = np.unique(numbers[order], return_index=True, return_counts=True)
    return distinct, times[order][starts + (counts - 1) // 2]


def _candidates(numbers: Ints, times: Floats) -> list[tuple[float, int, int]]:
    """For each period length that is tried: its best log p-value, the length, and the remainder."""
    order = np.argsort(-times, kind="stable")
    numbers, falling = numbers[order], -times[order]
    ranks = np.searchsorted(falling, falling, side="right")
    factorials = np.concatenate([[0.0], np.cumsum(np.log(np.arange(1, len(ranks) + 1)))])
    found = []
    for every in _lengths(numbers):
        log_p_values = _log_p_values(numbers % every, ranks, factorials)
        # Correct for testing many lengths, and many remainders for each.
        best = int(log_p_values.argmin())
        found.append((float(log_p_values[best]) + math.log(every * every / 2), every, best))
    return found


def _lengths(slowest_first: Ints) -> set[int]:
    """The period lengths to try: all short ones, and the commonest gaps between the slowest
    steps."""
    count = len(slowest_first)
    lengths = set(range(2, _TRY_ALL_PERIODS_UP_TO + 1))
    top = MIN_REPEATS
    while top <= 2 * count // _TRY_ALL_PERIODS_UP_TO + 1:
        gaps = Counter(np.diff(np.sort(slowest_first[:top])).tolist())
        lengths.update(gap for gap, _ in gaps.most_common(3))
        top += (top + 2) // 3
    return {length for length in lengths if 2 <= length <= (count - 1) // 2}


def _log_p_values(remainders: Ints, ranks: Ints, factorials: Floats) -> Floats:
    """For each remainder, the log probability that all of its steps, or three quarters of them,
    would rank this high by chance."""

    def choose(n: Ints | int, k: Ints) -> Floats:
        return factorials[n] - factorials[k] - factorials[n - k]

    counts = np.bincount(remainders)
    grouped, starts = ranks[np.argsort(remainders, kind="stable")], np.cumsum(counts) - counts
    log_p_values, usable = np.zeros(len(counts)), counts >= MIN_REPEATS
    counts, starts = counts[usable], starts[usable]
    for taken in (counts, np.maximum(MIN_REPEATS, (3 * counts + 3) // 4)):
        worst = grouped[starts + taken - 1]
        log_p = choose(counts, taken) + choose(worst, taken) - choose(len(ranks), taken)
        log_p_values[usable] = np.minimum(log_p_values[usable], log_p)
    return log_p_values

"""Estimates with 95% confidence intervals, for timings.

Timings are skewed, have spikes and are autocorrelated. The intervals in scipy.stats assume
independent samples, and would be too narrow.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

FEWEST_FOR_INTERVAL = 6
"""With fewer samples, even their full range contains the true median less than 95% of the time."""


@dataclass(frozen=True)
class Estimate:
    value: float
    low: float
    high: float

    @property
    def spread(self) -> float:
        """Half the interval's width, as a share of the value."""
        return (self.high - self.low) / 2 / self.value if self.value else 0.0

    def plus(self, other: "Estimate") -> "Estimate":
        value = self.value + other.value
        below = math.hypot(self.value - self.low, other.value - other.low)
        above = math.hypot(self.high - self.value, other.high - other.value)
        return Estimate(value, value - below, value + above)


def median(samples: Sequence[float]) -> Estimate:
    """The median. Its interval is a pair of order statistics, so no distribution is assumed."""
    ordered, middle = sorted(samples), statistics.median(samples)
    inflation = _variance_inflation([float(sample > middle) for sample in samples])
    reach = 1.96 * math.sqrt(len(samples) * inflation) / 2
    outside = max(0, math.floor(len(samples) / 2 - reach - 0.5))
    return Estimate(middle, ordered[outside], ordered[-1 - outside])


def mean(samples: Sequence[float]) -> Estimate:
    """The mean. Its interval uses the means of ten consecutive batches, to allow for bursts."""
    count = min(10, len(samples))
    edges = [len(samples) * i // count for i in range(count + 1)]
    groups = [statistics.fmean(samples[start:end]) for start, end in pairwise(edges)]
    value = statistics.fmean(samples)
    if count < 2:
        return Estimate(value, value, value)
    half = t_quantile(count - 1) * statistics.stdev(groups) / math.sqrt(count)
    return Estimate(value, value - half, value + half)


def ratio(tops: Sequence[float], bottoms: Sequence[float], groups: Sequence[int] = ()) -> Estimate:
    """The typical ratio of two or more pairs: a 20% trimmed mean of logs, with Yuen's interval.

    `groups` holds the first index of each group of consecutive pairs that may share a bias.
    """
    logs = [math.log(top / bottom) for top, bottom in zip(tops, bottoms, strict=True)]
    cut = len(logs) // 5
    kept = sorted(logs)[cut : len(logs) - cut]
    clipped = [min(max(value, kept[0]), kept[-1]) for value in logs]
    variance = statistics.variance(clipped) * _variance_inflation(clipped)
    error = math.sqrt(variance * (len(logs) - 1) / (len(kept) * (len(kept) - 1)))
    centre, half = statistics.fmean(kept), t_quantile(len(kept) - 1) * error
    runs = [clipped[a:b] for a, b in pairwise([*groups, len(logs)]) if b > a]
    if len(runs) > 1:  # a large group brings more of its bias into the mean
        weight = math.hypot(*map(len, runs)) / len(kept)
        between = statistics.stdev(map(statistics.fmean, runs)) * weight
        half = max(half, t_quantile(len(runs) - 1) * between)
    return Estimate(math.exp(centre), math.exp(centre - half), math.exp(centre + half))


def _variance_inflation(series: Sequence[float]) -> float:
    """How many correlated samples are worth one independent one.

    Sums the autocorrelations up to the first that is not positive. A machine that is slow for a
    while makes neighbours alike, and an interval that ignored this would be far too tight.
    """
    centre = statistics.fmean(series)
    centred = [value - centre for value in series]
    power = sum(value * value for value in centred)
    inflation = 1.0
    for lag in range(1, min(len(series) // 2, 200)):
        shared = sum(a * b for a, b in zip(centred, centred[lag:], strict=False))
        if shared <= 0:
            break
        inflation += 2 * shared / power
    return inflation


def t_quantile(freedom: int) -> float:
    """Student's t quantile: multiplies a standard error into half of a 95% interval."""
    from scipy.special import stdtrit  # slow to import, and most runs never get here

    return float(stdtrit(freedom, 0.975))

"""Computes the speed-up from the alternating turns of a case and its baseline."""

import math
import statistics
from dataclasses import dataclass, field
from itertools import pairwise

from steplab.bench.samples import StepSamples
from steplab.core import stats


@dataclass
class PairedTimes:
    """Each side's step time in each round, including an even share of its recurring costs."""

    alternation: str
    case: list[float] = field(default_factory=list)
    baseline: list[float] = field(default_factory=list)
    launch_starts: list[int] = field(default_factory=list)
    """The index of the first round of each launch."""
    uncertainty: tuple[float, float] = (0.0, 0.0)
    """The uncertainty that recurring costs add to the speed-up's logarithm: downwards, upwards."""
    median_speedup: float | None = None
    """The speed-up without recurring costs."""

    def speedup(self) -> stats.Estimate:
        found = stats.ratio(self.baseline, self.case, self.launch_starts)
        half_width = math.log(found.high / found.value)
        down, up = (math.exp(math.hypot(half_width, each)) for each in self.uncertainty)
        return stats.Estimate(found.value, found.value / down, found.value * up)


@dataclass
class TurnTimes:
    """One side's samples, divided into its turns."""

    samples: StepSamples
    starts: list[int] = field(default_factory=list)
    """The index of the first sample of each turn."""

    def medians(self) -> list[float]:
        steps, waits = self.samples.steps, self.samples.waits
        own = self._each([step - wait for step, wait in zip(steps, waits, strict=True)])
        return [time + wait for time, wait in zip(own, self._means(waits), strict=True)]

    def long_run(self) -> tuple[list[float], stats.Estimate]:
        """Each turn's step time, and the uncertainty that all turns share, as a factor.

        Most turns are too short to contain a rare cost, and the trimmed mean over turns would drop
        the few that do. So such costs are subtracted, and then spread evenly over all turns.
        """
        found = self.samples.recurring
        own = self._each(found.usual)
        waits, bursts = self._without_bursts(statistics.median(own))
        extra = found.extra.plus(bursts)
        least = min(self.samples.steps)
        times = [max(least, a + b + extra.value) for a, b in zip(own, waits, strict=True)]
        level = statistics.median(times)
        low = max(least, level + extra.low - extra.value)
        return times, stats.Estimate(1.0, low / level, 1 + (extra.high - extra.value) / level)

    def _spans(self) -> list[slice]:
        return [slice(*ends) for ends in pairwise([*self.starts, len(self.samples.steps)])]

    def _each(self, times: list[float]) -> list[float]:
        centre = statistics.fmean if self.samples.composed else statistics.median
        return [centre(times[span]) for span in self._spans()]

    def _means(self, times: list[float]) -> list[float]:
        return [statistics.fmean(times[span]) for span in self._spans()]

    def _without_bursts(self, own: float) -> tuple[list[float], stats.Estimate]:
        """Each turn's wait for data with unusually long waits replaced by the median, and the mean
        time per step that this removed."""
        waits = self._means(self.samples.steady_waits())
        usual = statistics.median_low(waits)
        kept = [wait if wait - usual < (own + usual) / 4 else usual for wait in waits]
        bursts = [
            wait - left
            for wait, left, span in zip(waits, kept, self._spans(), strict=True)
            for _ in range(span.start, span.stop)
        ]
        return kept, stats.mean(bursts)


def pair(
    alternation: str, case: TurnTimes, baseline: TurnTimes, launch_starts: list[int]
) -> PairedTimes:
    (ours, our_error), (theirs, their_error) = case.long_run(), baseline.long_run()
    uncertainty = (
        math.hypot(math.log(our_error.high), math.log(their_error.low)),
        math.hypot(math.log(our_error.low), math.log(their_error.high)),
    )
    by_medians = stats.ratio(baseline.medians(), case.medians()).value
    return PairedTimes(alternation, ours, theirs, list(launch_starts), uncertainty, by_medians)

"""From the turns of two sides to the speed-up of a long run."""

import math
import statistics
from dataclasses import dataclass, field
from itertools import pairwise

from steplab.bench.samples import StepSamples
from steplab.core import stats


@dataclass
class PairedTimes:
    """The step time of each side in each round, with its share of the costs that recur."""

    alternation: str
    case: list[float] = field(default_factory=list)
    baseline: list[float] = field(default_factory=list)
    sittings: list[int] = field(default_factory=list)
    """The round with which each began."""
    doubt: tuple[float, float] = (0.0, 0.0)
    """How far the costs that recur may put the speed-up's logarithm down, and up."""
    median_speedup: float | None = None
    """Without those costs."""

    def speedup(self) -> stats.Estimate:
        found = stats.ratio(self.baseline, self.case, self.sittings)
        half_width = math.log(found.high / found.value)
        down, up = (math.exp(math.hypot(half_width, each)) for each in self.doubt)
        return stats.Estimate(found.value, found.value / down, found.value * up)


@dataclass
class TurnTimes:
    """Of one side."""

    samples: StepSamples
    starts: list[int] = field(default_factory=list)
    """The sample with which each began."""

    def medians(self) -> list[float]:
        steps, waits = self.samples.steps, self.samples.waits
        own = self._each([step - wait for step, wait in zip(steps, waits, strict=True)])
        return [time + wait for time, wait in zip(own, self._means(waits), strict=True)]

    def long_run(self) -> tuple[list[float], stats.Estimate]:
        """Each turn's step, and the factor by which all may be off.

        A turn is too short to hold its share of a rare cost, and a trimmed mean of turns would
        drop those that do hold it. So such costs are taken out, and shared evenly.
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
        """Each turn's wait for data, and for each step what the turns of long waits had more."""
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
    alternation: str, case: TurnTimes, baseline: TurnTimes, sittings: list[int]
) -> PairedTimes:
    (ours, our_error), (theirs, their_error) = case.long_run(), baseline.long_run()
    doubt = (
        math.hypot(math.log(our_error.high), math.log(their_error.low)),
        math.hypot(math.log(our_error.low), math.log(their_error.high)),
    )
    by_medians = stats.ratio(baseline.medians(), case.medians()).value
    return PairedTimes(alternation, ours, theirs, list(sittings), doubt, by_medians)

"""Whether a case is faster or slower in one run than in another, given how runs drift."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steplab.bench import BenchResult
from steplab.core.result import Range
from steplab.track.compare.run_to_run import RunToRunVariation, drift
from steplab.track.history.series import Floats
from steplab.track.nightly.result import NightlyResult

Timed = BenchResult | NightlyResult

# Without a history. Timing one model against itself, one run after the other, gave up to 1.30.
_ASSUMED = {"time": math.log(1.30), "control": math.log(1.25), "speedup": math.log(1.08)}


class TimeRatio(NamedTuple):
    """The second run's time over the first's."""

    log: float
    reach: float
    basis: str
    history: int

    @property
    def interval(self) -> Range:
        return math.exp(self.log - self.reach), math.exp(self.log + self.reach)

    def verdict(self, min_effect: float) -> str:
        least = math.log1p(min_effect)
        if abs(self.log) + self.reach <= least:
            return "same"
        if abs(self.log) > self.reach and abs(self.log) >= least:
            return "slower" if self.log > 0 else "faster"
        return "cannot tell"


@dataclass(frozen=True)
class PastFigures:
    """One case's figures in every run of its history."""

    step_ms: Floats
    control_ms: Floats
    speedup: Floats
    pair: list[int]
    """The places of the compared runs."""

    @classmethod
    def none(cls) -> "PastFigures":
        return cls(np.empty(0), np.empty(0), np.empty(0), [])


def ratio(
    old: Timed, new: Timed, past: PastFigures, cases: int, one_machine: bool = True
) -> TimeRatio:
    """Both have a step time. The interval is to hold for so many `cases` together."""
    assert old.step_ms and new.step_ms

    def drift_of(values: Floats, basis: str) -> RunToRunVariation:
        return drift(values, past.pair, _ASSUMED[basis], cases)

    own = math.hypot(_reach(old.step_ms, old.step_ci_ms), _reach(new.step_ms, new.step_ci_ms))
    change = math.log(new.step_ms / old.step_ms)
    found = _ratio(change, own, drift_of(past.step_ms, "time"), "time")
    if not one_machine:
        return found
    before, after = (getattr(each, "control_ms", None) for each in (old, new))
    if before and after:
        pace = math.log(after / before)
        net = _ratio(
            change - pace, own, drift_of(past.step_ms / past.control_ms, "control"), "control"
        )
        found = _paced(found, net, pace, drift_of(past.control_ms, "time"), new.setup.device)
    if old.speedup and new.speedup and old.against == new.against:
        own = math.hypot(_reach(old.speedup, old.speedup_ci), _reach(new.speedup, new.speedup_ci))
        lost = math.log(old.speedup / new.speedup)
        found = _sharpened(found, _ratio(lost, own, drift_of(past.speedup, "speedup"), "speedup"))
    return found


def _ratio(log: float, own: float, between: RunToRunVariation, basis: str) -> TimeRatio:
    """A history's spread includes that within a run, unless these runs were noisier than most."""
    reach = max(own, between.reach) if between.runs else math.hypot(own, between.reach)
    return TimeRatio(log, reach, basis, between.runs)


def _reach(value: float, interval: Range | None) -> float:
    return max(abs(math.log(end / value)) for end in interval if end > 0) if interval else 0.0


def _paced(
    plain: TimeRatio, net: TimeRatio, pace: float, usual: RunToRunVariation, device: str | None
) -> TimeRatio:
    """The tighter of the two. Beyond the history, how far the case follows the control is open."""
    unusual = max(0.0, abs(pace) - (usual.reach if usual.runs else 0.0))
    plain = plain._replace(reach=plain.reach + unusual)
    if device == "cuda" and not net.history:  # the control says little of a GPU
        return plain
    net = net._replace(reach=net.reach + unusual)
    if net.reach < plain.reach:
        return net
    # The times may stand out of a short history though the machine moved by most of that too.
    explained = device != "cuda" and pace * plain.log > plain.log**2 / 2
    return plain._replace(reach=max(plain.reach, abs(plain.log))) if explained else plain


def _sharpened(timed: TimeRatio, lost: TimeRatio) -> TimeRatio:
    """Speed-ups are alternated, so they see through drift. But they are blind to what changes the
    baseline too, so they only settle a change that the times show as well, and never a `same`."""
    undecided = abs(timed.log) <= timed.reach
    agreed = timed.log * lost.log > lost.log**2 / 2 and abs(timed.log - lost.log) <= timed.reach
    return lost if undecided and agreed and abs(lost.log) > lost.reach else timed

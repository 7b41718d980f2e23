"""What a night should measure again before it raises it, and what the new measurements say."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from steplab.store.store import Store
from steplab.track.changes.detection.noise import SHORTEST
from steplab.track.history.drifts import apart, drifts_of
from steplab.track.history.explain import leading_operator, results_at
from steplab.track.history.levels import NEAR, WINDOW, Series, middle, series_of, steps_of
from steplab.track.history.series import CACHES, History
from steplab.track.nightly.result import NightlyResult

# In standard deviations of a night: enough for a second look, or with an operator to blame;
# and enough without one.
_SUSPECT, _CERTAIN = 2.5, 4.0
_LEAST_SUDDEN = 0.05  # anything smaller waits for the detector's three nights
_SAME_CODE = 1.5
_FIGURES = {
    "time": "step_ms",
    "speedup": "speedup",
    "memory": "peak_memory_mb",
    "compile": "compile_s",
}


@dataclass(frozen=True)
class Alarm:
    series: Series
    since: str
    start: int
    split: int
    bar: float
    """What a measurement must cost beyond the old level."""
    bar_with_operator: float
    """The same when the profiles agree on one operator."""
    sudden: bool
    """Whether it rests on tonight, so that every measurement has to clear the bar."""

    def value(self, result: NightlyResult) -> float | None:
        """None if that result has nothing comparable."""
        metric = self.series.metric
        if metric == "compile" and CACHES[self.series.cache] != (result.compile_cache or ""):
            return None
        return getattr(result, _FIGURES[metric]) or None


def fresh_alarms(history: History, case: int, min_effect: float) -> Iterator[Alarm]:
    """Those of the history's last night that no retest has confirmed."""
    tonight = len(history.nights) - 1
    for series in series_of(history, case):
        if series.columns[-1] != tonight:
            continue
        steps = steps_of(history, series, min_effect)
        drifts = list(drifts_of(series, steps, min_effect))
        steps = apart(series, steps, drifts, min_effect)
        last = steps[-1] if steps else None
        # After a drift, only its last nights are at today's level.
        first = max([last.split if last else 0, *(d.trend.end - SHORTEST for d in drifts)])
        if alarm := _sudden(history, series, first, min_effect):
            yield alarm
        elif last and last.effect > 0 and last.confirmed is None and _is_recent(series, last.split):
            since, bar = history.nights[series.columns[last.split]].run, last.effect / 2
            yield Alarm(series, since, last.start, last.split, bar, bar, sudden=False)


def _is_recent(series: Series, split: int) -> bool:
    return len(series.values) - split <= WINDOW


def _sudden(history: History, series: Series, first: int, min_effect: float) -> Alarm | None:
    """Tonight alone stands far out of the level that began at `first`."""
    costs, split = series.costs, len(series.costs) - 1
    start = max(first, split - WINDOW)
    if start >= split:
        return None
    effect = costs[-1] - middle(costs[start:split])
    while split - start > 2 and len(costs) - split <= NEAR:  # it may have begun unconfirmed
        if abs(costs[split - 1] - costs[-1]) > effect / 4:
            break
        split -= 1
    before = costs[start:split]
    error = series.noise(start, split) * math.sqrt(1 + 1 / len(before))
    least = math.log1p(max(min_effect, _LEAST_SUDDEN))
    weak = max(_SUSPECT * error, least)
    if costs[-1] - middle(before) <= weak or not series.is_real(start, split, len(costs), effect):
        return None
    # What the machine has done to an unchanged case before, it can do again.
    bar = max(_CERTAIN * error, least, 1.5 * (before.max() - middle(before)))
    old, new = (history.nights[series.columns[at]] for at in (split - 1, split))
    if old.same_code(new) and series.metric != "memory":
        bar, weak = bar * _SAME_CODE, weak * _SAME_CODE
    return Alarm(series, new.run, start, split, bar, weak, sudden=True)


class RetestEvidence:
    """Weighs the measurements of an alarm."""

    def __init__(self, store: Store, history: History, alarm: Alarm) -> None:
        self.alarm, series = alarm, alarm.series
        columns = series.columns[max(alarm.start, alarm.split - 3) : alarm.split]
        earlier = results_at(store, history, series.case, columns.tolist())
        self._earlier = [each for each in earlier if isinstance(each, NightlyResult)]

    def holds(self, measured: Sequence[NightlyResult]) -> bool:
        """Each of them has the figure."""
        alarm = self.alarm
        blamed = alarm.series.metric in ("time", "speedup") and self._one_operator(measured)
        excess = [self._excess(result, blamed) for result in measured]
        least = min(excess) if alarm.sudden else float(np.mean(excess[1:] or excess))
        return bool(least > (alarm.bar_with_operator if blamed else alarm.bar))

    def _one_operator(self, measured: Sequence[NightlyResult]) -> bool:
        """A busy machine slows every operator, or now one and now another."""
        names = {leading_operator(self._earlier, [result]) for result in measured}
        return len(names) == 1 and None not in names

    def _excess(self, result: NightlyResult, blamed: bool) -> float:
        alarm, series = self.alarm, self.alarm.series
        value = alarm.value(result)
        assert value is not None
        tried = series.with_last(value, result.control_ms)
        last = len(tried.values) - 1
        effect = tried.costs[last] - middle(tried.costs[alarm.start : alarm.split])
        if alarm.sudden and not tried.is_real(alarm.start, last, last + 1, effect):
            return -math.inf
        if series.metric == "memory":
            return effect
        usual = middle(np.array([_crowding(each) for each in self._earlier] or [0.0]))
        return effect - max(0.0, _crowding(result) - usual) * (0.5 if blamed else 1.0)


def _crowding(result: NightlyResult) -> float:
    """What waiting for a core may have cost. Threads that wait for each other multiply it."""
    lost = -math.log1p(-min(result.waited or 0.0, 0.9))
    return lost * (3 if (result.setup.threads or 1) * result.setup.ranks > 1 else 1)

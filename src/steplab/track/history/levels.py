"""One figure of one case over the nights, cut into levels.

The detector needs three nights at a new level. A night whose alarm was confirmed in new processes
starts a level at once, and that level ends as soon as the figure is back.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from steplab.track.changes.detection.shifts import Scaled, Shift, shifts_of
from steplab.track.history.series import CACHES, Floats, History, Whole
from steplab.track.nightly.result import Retest

WINDOW = 30
NEAR = 2
"""By so many nights a change point may move as more nights come in."""

# The noise that is assumed until the history has shown its own, and the least that is believed.
_PRIOR = {"time": 0.10, "speedup": 0.05, "memory": 0.03, "compile": 0.20}
_FLOOR = {"time": 0.002, "speedup": 0.002, "memory": 0.002, "compile": 0.02}
LEAST_COMPILE_S = 0.5
_FEWEST_TO_CHOOSE = 8


@dataclass(frozen=True)
class Series:
    case: int
    metric: str
    cache: int
    """For compile time, the state of the cache: each has a series of its own."""
    columns: Whole
    values: Floats
    controls: Floats | None
    """The machine's speed on each night, for a figure that depends on it."""

    @cached_property
    def _views(self) -> tuple[Floats, Floats | None]:
        """As it was measured, and with the machine's speed taken out: the quieter one first."""
        plain = np.log(self.values) * self.sign
        if self.controls is None:
            return plain, None
        net = plain - np.log(self.controls)
        quieter = len(plain) >= _FEWEST_TO_CHOOSE and _jitter(plain) < 0.8 * _jitter(net)
        return (plain, net) if quieter else (net, plain)

    @property
    def costs(self) -> Floats:
        """Logarithms, of which higher is worse."""
        return self._views[0]

    @property
    def other_costs(self) -> Floats | None:
        return self._views[1]

    @cached_property
    def shifts(self) -> dict[int, Shift]:
        """Every clear one, however small, by its position."""
        scaled = Scaled.of(np.exp(self.costs * self.sign), 0)
        return shifts_of(scaled) if scaled else {}

    @property
    def sign(self) -> int:
        return -1 if self.metric == "speedup" else 1

    def noise(self, start: int, end: int) -> float:
        """Of one night's cost, from those nights and from the whole series."""
        prior = _PRIOR[self.metric] * math.exp(-(len(self.values) - 2) / 8)
        own = max(_spread(self.costs[start:end]), self._jitter, _FLOOR[self.metric])
        return math.hypot(own, prior)

    @cached_property
    def _jitter(self) -> float:
        """Without the last night, which may be the one on trial."""
        return _jitter(self.costs[:-1]) if len(self.costs) > 5 else 0.0

    def with_last(self, value: float, control: float | None) -> "Series":
        """With another measurement in place of the last night's."""
        controls = self.controls
        if controls is not None and control:
            controls = np.append(controls[:-1], control)
        return replace(self, values=np.append(self.values[:-1], value), controls=controls)

    def level(self, start: int, end: int) -> float:
        return middle(self.values[start:end])

    def is_real(self, start: int, split: int, end: int, effect: float) -> bool:
        """Not if the other view clearly lacks it: then the machine changed, or the control did."""
        moved = abs(self.level(split, end) - self.level(start, split))
        if self.metric == "compile" and moved < LEAST_COMPILE_S:
            return False
        other = self.other_costs
        if other is None:
            return True
        seen = (middle(other[split:end]) - middle(other[start:split])) * math.copysign(1, effect)
        error = _spread(other[start:split]) * math.sqrt(1 / (split - start) + 1 / (end - split))
        return seen >= min(abs(effect) / 2, abs(effect) - 2 * error)


@dataclass(frozen=True)
class LevelChange:
    """A change of level. Positions count the series' own nights."""

    start: int
    split: int
    end: int
    """The nights around it that give its levels."""
    before: float
    after: float
    """Costs."""
    fixed: bool = False
    known: bool = False
    """Whether it counts from its first night, because measuring again did not refute it."""
    confirmed: bool | None = None

    @property
    def effect(self) -> float:
        return self.after - self.before


def series_of(history: History, case: int) -> Iterator[Series]:
    figures = [
        ("time", 0, history.step_ms[case]),
        ("speedup", 0, history.speedup[case]),
        ("memory", 0, history.memory_mb[case]),
    ]
    for cache in range(CACHES.index("partly cached")):  # which may be anything in between
        values = np.where(history.cache[case] == cache, history.compile_s[case], np.nan)
        figures.append(("compile", cache, values))
    for metric, cache, values in figures:
        columns = np.flatnonzero((values > 0) & (values < np.inf))
        if len(columns) > 1:
            controls = history.control_ms[case, columns]
            paced = metric in ("time", "compile") and bool((controls > 0).all())
            yield Series(case, metric, cache, columns, values[columns], controls if paced else None)


def steps_of(history: History, series: Series, min_effect: float) -> list[LevelChange]:
    verdicts = _verdicts(history, series)
    known = {split: at for at, (split, retest) in verdicts.items() if retest.stands and split}
    found = _detected(series, min_effect)
    sizes = {
        split: size
        for split, size in found.items()
        if size < 0 or all(abs(split - other) > NEAR for other in known)
    }
    splits = sorted({*sizes, *known})
    for start, split, end in list(_around(splits, len(series.values), whole=True)):
        high = series.costs[known[split]] if split in known else None
        if (back := _return(series, max(start, split - WINDOW), split, end, high)) is not None:
            splits.append(back)
    steps = []
    for start, split, end in _around(sorted(splits), len(series.values)):
        before, after = middle(series.costs[start:split]), middle(series.costs[split:end])
        after = before + sizes[split] if len(splits) == len(found) and split in sizes else after
        steps.append(LevelChange(start, split, end, before, after))
    return [
        _judged(series, step, steps[n + 1 :], step.split in known, verdicts)
        for n, step in enumerate(steps)
        if abs(math.expm1(step.effect * series.sign)) >= min_effect * (1 - 1e-9) and step.effect
    ]


def _verdicts(history: History, series: Series) -> dict[int, tuple[int, Retest]]:
    """By the night of each retest: where its level began, and what came of it."""
    retests = history.retests.get((series.case, series.metric), {})
    return {
        int(np.searchsorted(series.columns, column)): (
            int(np.searchsorted(series.columns, history.columns.get(retest.since, 0))),
            retest,
        )
        for column, retest in retests.items()
        if column in series.columns
    }


def _detected(series: Series, min_effect: float) -> dict[int, float]:
    """The detector's shifts that also stand out of the noise that a short history may hide."""
    shifts = [shift for shift in series.shifts.values() if shift.reaches(min_effect)]
    found = {}
    around = _around([shift.index for shift in shifts], len(series.values))
    for shift, (start, split, end) in zip(shifts, around, strict=True):
        effect = math.log(shift.after / shift.before) * series.sign
        error = series.noise(start, split) * math.sqrt(1 / (split - start) + 1 / (end - split))
        if abs(effect) > 3 * error and series.is_real(start, split, end, effect):
            found[split] = effect
    return found


def _around(splits: list[int], length: int, whole: bool = False) -> Iterator[tuple[int, int, int]]:
    edges, reach = [0, *splits, length], length if whole else WINDOW
    for start, split, end in zip(edges, splits, edges[2:], strict=False):
        yield max(start, split - reach), split, min(end, split + reach)


def _return(series: Series, start: int, split: int, end: int, high: float | None) -> int | None:
    """The night from which a raised level is back. Of a large rise, one night may show that."""
    costs, before = series.costs[split:end], middle(series.costs[start:split])
    effect = (middle(costs[:WINDOW]) if high is None else high) - before
    if effect <= 0 or len(costs) < 2:
        return None
    noise = series.noise(start, split)
    votes = np.where(costs < fixed_below(before, effect, noise), 1, -1)
    lead = np.cumsum(votes[::-1])[::-1][1:]  # nights that are back over those that are not
    needed = 1 if effect > 6 * noise or high is not None else 3
    return split + 1 + int(lead.argmax()) if lead.max() >= needed else None


def fixed_below(before: float, effect: float, noise: float) -> float:
    """Below it a regression is fixed. Half a fix is none."""
    return before + min(effect / 2, max(3 * noise, 0.01))


def _judged(
    series: Series,
    step: LevelChange,
    later: list[LevelChange],
    known: bool,
    verdicts: dict[int, tuple[int, Retest]],
) -> LevelChange:
    line = fixed_below(step.before, step.effect, series.noise(step.start, step.split))
    own = {at: each for at, (since, each) in verdicts.items() if abs(since - step.split) <= NEAR}
    tonight = own.get(len(series.values) - 1)
    refuted = tonight is not None and not tonight.stands and step.effect > 0
    proven = known and any(each.confirmed for each in own.values())
    fixed = any(each.after < line for each in later)
    return replace(step, fixed=fixed, known=known, confirmed=proven or (False if refuted else None))


def middle(values: Floats) -> float:
    """The median, several times as fast as numpy's on a few values."""
    ordered = np.sort(values)
    return float(ordered[len(ordered) // 2] + ordered[(len(ordered) - 1) // 2]) / 2


def _spread(values: Floats) -> float:
    return 1.4826 * middle(np.abs(values - middle(values)))


def _jitter(values: Floats) -> float:
    """Noise from the differences of neighbours, which shifts and drift hardly touch."""
    return 1.0484 * middle(np.abs(np.diff(values)))

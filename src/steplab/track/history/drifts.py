"""Finds the drifts in one metric of one case: changes that are spread over many nights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from steplab.track.changes.detection.drifts import drifts_in, levels_near
from steplab.track.changes.detection.noise import MIN_LEVEL_LENGTH, running_median
from steplab.track.changes.detection.ramps import shapes
from steplab.track.changes.detection.trends import RampTrend
from steplab.track.history.levels import LEAST_COMPILE_S, WINDOW, LevelChange, Series, fixed_below
from steplab.track.history.series import Floats


@dataclass(frozen=True)
class TrackedDrift:
    """Its positions index the series, which has only the nights with a value."""

    trend: RampTrend
    """On the scale of `Series.costs`."""
    before: float
    after: float
    """`before` and `after` are in the metric's unit."""
    fixed: bool


def drifts_of(
    series: Series, steps: list[LevelChange], min_effect: float
) -> Iterator[TrackedDrift]:
    sizes = {at: math.log(s.after / s.before) * series.sign for at, s in series.shifts.items()}
    large = {at for at, shift in series.shifts.items() if shift.reaches(min_effect)}
    own = {step.split: step.effect for step in steps}
    for trend in drifts_in(series.costs, sizes | own, large | set(own)):
        noise = series.noise(trend.start, trend.start + 1)  # a wider window would include drift
        large_enough = abs(math.expm1(trend.size * series.sign)) >= min_effect
        if not (large_enough and abs(trend.size) > 3 * noise and _is_beyond_machine(series, trend)):
            continue
        level, moved, _ = _regress_on_ramp(
            np.log(series.values) * series.sign - series.costs, trend
        )
        before = math.exp((trend.before + level) * series.sign)
        after = before * math.exp((trend.size + moved) * series.sign)
        if series.metric != "compile" or abs(after - before) >= LEAST_COMPILE_S:
            yield TrackedDrift(trend, before, after, _is_fixed(series, trend, noise))


def steps_outside_drifts(
    series: Series, steps: list[LevelChange], drifts: list[TrackedDrift], min_effect: float
) -> list[LevelChange]:
    """The steps that no drift explains. A step confirmed in the last three nights is always kept,
    because it is too new to tell."""
    absorbed = {at for each in drifts for at in each.trend.absorbs}
    newest = len(series.values) - MIN_LEVEL_LENGTH
    steps = [s for s in steps if s.split not in absorbed or (s.known and s.split >= newest)]
    levels = levels_near(series.costs, [s.split for s in steps], [each.trend for each in drifts])
    kept = []
    for step in steps:
        if step.split not in levels:
            kept.append(step)
            continue
        before, after = levels[step.split]
        if (after - before) * math.copysign(1, step.effect) >= math.log1p(min_effect):
            start, end = (
                max(step.start, step.split - MIN_LEVEL_LENGTH),
                min(step.end, step.split + MIN_LEVEL_LENGTH),
            )
            kept.append(replace(step, start=start, end=end, before=before, after=after))
    return kept


def _is_beyond_machine(series: Series, trend: RampTrend) -> bool:
    """False if `other_costs` clearly lacks the drift: then the machine or the control drifted."""
    if series.other_costs is None:
        return True
    _, moved, error = _regress_on_ramp(series.other_costs - series.costs, trend)
    size = abs(trend.size)
    return size + moved * math.copysign(1, trend.size) >= min(size / 2, size - 2 * error)


def _regress_on_ramp(values: Floats, trend: RampTrend) -> tuple[float, float, float]:
    """The values' level before the trend, how far they move during it, and that move's standard
    error."""
    near = slice(max(0, trend.start - WINDOW // 3), trend.end + WINDOW // 3)
    shape, values = shapes([(trend.start, trend.end)], len(values))[0, near], values[near]
    centred = shape - shape.mean()
    moved = float(centred @ values / (centred @ centred))
    rest = values - moved * shape
    return float(rest.mean()), moved, float(rest.std() / np.linalg.norm(centred))


def _is_fixed(series: Series, trend: RampTrend, noise: float) -> bool:
    later = series.costs[trend.end :]
    if len(later) < MIN_LEVEL_LENGTH:
        return False
    line = fixed_below(trend.before, trend.size, noise)
    newest = running_median(later[-MIN_LEVEL_LENGTH:], MIN_LEVEL_LENGTH)
    return bool(min(running_median(later, 2 * MIN_LEVEL_LENGTH + 1).min(), newest[0]) < line)

"""Chooses the ramps that explain a series, in addition to its steps or in place of them."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby

import numpy as np

from steplab.track.changes.detection.evidence import median
from steplab.track.changes.detection.noise import Floats, scatter
from steplab.track.changes.detection.ramps import MARGIN, Fit, RampFitter, shapes

_USUAL, _STRICT = (12.0, 10.0), (26.0, 22.0)
"""The evidence needed for a ramp, and for each further ramp that bends the same curve."""
_NOISE_WANDER = {0.6: 0.08, 0.8: 0.2, 1.0: 0.2}
"""By autocorrelation, the relative change that noise alone can produce. A smaller drift in such
noise needs `_STRICT` evidence."""
_MOST_BENDS = 3
_STEP_EVIDENCE = 15.0
"""The evidence that a step on a ramp needs to be reported separately."""
_LEAST_SIZE = 3.5
"""The smallest drift, in standard deviations of one value around the fit."""
_JUMP_SIGMAS = 6.0
_MIN_LASTING = 8
_MOST_RAMPS = 12
_MOST_VALUES, _MOST_STEPS = 400, 24
"""With more values, a series is first averaged in blocks. With more steps, they are not
refitted."""


@dataclass(frozen=True)
class RampTrend:
    """A stretch over which the level keeps moving one way."""

    start: int
    """The last position at the old level."""
    end: int
    """The first position at the new level."""
    before: float
    size: float
    """Excludes the steps within it that are reported separately."""
    absorbs: tuple[int, ...] = ()
    """The positions of the steps that turned out to be part of it."""


def trends_in(values: Floats, steps: Mapping[int, float]) -> list[RampTrend]:
    """`values` must have no spikes. `steps` has the size of each step, by position."""
    if len(values) <= MARGIN + 2:
        return []
    if len(values) > _MOST_VALUES:
        return _trends_in_long(values, steps)
    splits = sorted(steps) if len(steps) <= _MOST_STEPS else []
    rest = values if splits else values - _stepped(steps, len(values))
    return _shifted(_fitted(rest, splits, scatter(values)), 1, values - rest)


def _trends_in_long(values: Floats, steps: Mapping[int, float]) -> list[RampTrend]:
    """Finds trends in the means of blocks, then fits each short one again at full resolution."""
    sharp = {at: size for at, size in steps.items() if _is_sharp(values, at)}
    count, stepped = len(values), _stepped(sharp, len(values))
    width = math.ceil(count / _MOST_VALUES)
    starts = np.arange(0, count, width)
    means = np.add.reduceat(values - stepped, starts) / np.diff(starts, append=count)
    found: list[RampTrend] = []
    for rough in _shifted(_fitted(means, [], scatter(values), jumps=True), width, stepped):
        blurred = _within([at for at in steps if at not in sharp], rough.start, rough.end)
        closer = _refit_locally(values, steps, replace(rough, absorbs=blurred))
        found += [each for each in closer if not found or each.start >= found[-1].end]
    return found


def _refit_locally(values: Floats, steps: Mapping[int, float], rough: RampTrend) -> list[RampTrend]:
    reach = rough.end - rough.start
    first, last = max(0, rough.start - reach), min(len(values), rough.end + reach)
    if 2 * (last - first) > len(values):
        return [rough]
    near = {at - first: size for at, size in steps.items() if first < at < last}
    moved = (_moved(each, first) for each in trends_in(values[first:last], near))
    return [each for each in moved if each.start < rough.end and rough.start < each.end]


def _stepped(steps: Mapping[int, float], count: int) -> Floats:
    jumps = np.zeros(count)
    jumps[list(steps)] = list(steps.values())
    return np.cumsum(jumps)


def _shifted(trends: list[RampTrend], width: int, taken_out: Floats) -> list[RampTrend]:
    """Converts positions from blocks of `width` to single values, and adds `taken_out` back."""
    last = len(taken_out) - 1
    return [
        replace(
            each,
            start=each.start * width,
            end=min(last, each.end * width + width - 1),
            before=each.before + float(taken_out[each.start * width]),
        )
        for each in trends
    ]


def _moved(trend: RampTrend, by: int) -> RampTrend:
    absorbs = tuple(at + by for at in trend.absorbs)
    return replace(trend, start=trend.start + by, end=trend.end + by, absorbs=absorbs)


def _fitted(
    values: Floats, splits: list[int], noise: float, jumps: bool = False
) -> list[RampTrend]:
    """`jumps` accepts a trend that is one jump, as a drift can be in the means of blocks."""
    blurred = [at for at in splits if not _is_sharp(values, at)]
    if not blurred and _is_flat(values, splits, noise):
        return []
    fitter = RampFitter(values)
    fit = fitter.fit(splits, [])
    while len(fit.ramps) < _MOST_RAMPS and (better := _improved(fitter, fit, blurred)):
        fit = better
    levels = fit.levels(len(values))
    levels += np.mean(values - levels)
    least = _LEAST_SIZE * max(noise, float(np.std(values - levels)))
    steps = dict(zip(fit.splits, fit.sizes.tolist(), strict=False))
    rest = values - _stepped(steps, len(values))
    dropped = [at for at in splits if at not in fit.splits]
    misfit = partial(_misfit, values - levels, least / _LEAST_SIZE)
    return [
        RampTrend(
            start,
            end,
            float(levels[start]) + misfit(start),
            size + misfit(end) - misfit(start),
            _within(dropped, start, end),
        )
        for start, end, size in _runs(fit, len(values))
        if abs(size) >= least and (jumps or _is_gradual(rest, start, end, size, noise))
        if not _is_edge_of_step(steps, start, end, size)
    ]


def _misfit(residuals: Floats, noise: float, at: int) -> float:
    """How far the values near `at` are from the fitted ramp, or 0 if that is within the noise."""
    near = residuals[max(0, at - 3) : at + 4]
    return median(near) * (abs(median(near)) > noise)


def _is_edge_of_step(steps: Mapping[int, float], start: int, end: int, size: float) -> bool:
    """Whether a short ramp is only a step that took a few values to begin or to settle."""
    near = _within(list(steps), start, end)
    return end - start <= 2 * _MIN_LASTING and any(abs(steps[at]) > abs(size) / 2 for at in near)


def _is_gradual(values: Floats, start: int, end: int, size: float, noise: float) -> bool:
    """False if one jump makes up half of the change, or if the new level does not last."""
    jump = np.abs(np.diff(values[max(0, start - 1) : end + 2])).max()
    if jump > max(abs(size) / 2, _JUMP_SIGMAS * noise):
        return False
    reach = max(_MIN_LASTING, (end - start) // 4)
    near = values[max(0, start - reach) : end + reach + 1]
    reach = min(reach, len(near) // 3)
    return (median(near[-reach:]) - median(near[:reach])) / size > 0.4


def _is_sharp(values: Floats, split: int) -> bool:
    """Whether most of a step's size already shows in the two values on each side of it."""
    near, far = (
        median(values[split : split + reach]) - median(values[max(0, split - reach) : split])
        for reach in (2, 12)
    )
    return near * far >= 0.75 * far**2


def _is_flat(values: Floats, splits: list[int], noise: float) -> bool:
    """A cheap test that spares most series the cost of fitting ramps."""
    rest = np.concatenate([part - part.mean() for part in np.split(values, splits)])
    return bool(np.ptp(np.convolve(rest, np.full(5, 0.2), "valid")) <= _LEAST_SIZE * noise * 0.8)


def _improved(fitter: RampFitter, fit: Fit, blurred: list[int]) -> Fit | None:
    """The fit with one more ramp, or None if that lacks evidence. A curve may need several ramps
    before they have enough together."""
    tried = [_pruned(fitter, fitter.refined(each)) for each in _proposals(fitter, fit, blurred)]
    best = max(tried, key=lambda each: _surplus(fit, each), default=None)
    if best is None or _surplus(fit, best) >= 0:
        return best
    for _ in range(_MOST_BENDS):
        bent = _pruned(fitter, fitter.refined(fitter.with_another(best)))
        if best.cost - bent.cost < _USUAL[1] / 2 or not _one_way(bent, len(fit.ramps)):
            return None
        if _surplus(fit, best := bent) >= 0:
            return best
    return None


def _proposals(fitter: RampFitter, fit: Fit, blurred: list[int]) -> Iterator[Fit]:
    """Fits with a new ramp: beside the steps, in place of one blurred step, or in place of all."""
    beside = fitter.with_another(fit)
    if beside.autocorrelation == 1 or fit.cost - beside.cost > _USUAL[0] / 2:
        yield beside
    doubtful = [at for at in blurred if at in fit.splits]
    groups = [[at] for at in doubtful] + [doubtful] * bool(doubtful)
    for number, group in enumerate(groups):
        without = fitter.fit([at for at in fit.splits if at not in group], fit.ramps)
        across = group[0] if number < len(doubtful) else None
        ramps = fitter.with_another(without, across).ramps
        if len(ramps) > len(fit.ramps):
            kept = [at for at in fit.splits if at not in _within(group, *ramps[-1])]
            yield fitter.refined(fitter.fit(kept, ramps))


def _pruned(fitter: RampFitter, fit: Fit) -> Fit:
    """Drops the steps that the fit's ramps already explain."""
    for at in {at for ramp in fit.ramps for at in _within(list(fit.splits), *ramp)}:
        without = fitter.fit([other for other in fit.splits if other != at], fit.ramps)
        fit = without if without.cost - fit.cost < _STEP_EVIDENCE else fit
    return fit


def _surplus(old: Fit, new: Fit) -> float:
    """How much more evidence `new` has than it needs. A ramp must clearly beat a single step."""
    spared = _STEP_EVIDENCE * max(0, len(old.splits) - len(new.splits) - 1)
    added = new.rises[len(old.ramps) :]
    outliers = _NOISE_WANDER.get(new.autocorrelation, 0) * min(2, len(added))
    first, further = _STRICT if abs(added.sum()) < min(outliers, _NOISE_WANDER[1]) else _USUAL
    return old.cost - new.cost + spared - first - further * (len(added) - 1)


def _one_way(fit: Fit, first: int) -> bool:
    """Whether the ramps from index `first` on make a curve that hardly turns back."""
    ramps = fit.ramps[first:]
    moves = np.diff(fit.rises[first:] @ shapes(ramps, max(end for _, end in ramps) + 1))
    return bool(abs(moves.sum()) >= 0.8 * np.abs(moves).sum())


def _within(splits: list[int], start: int, end: int) -> tuple[int, ...]:
    """The steps on a ramp or just outside it, because a ramp's corners also look like steps."""
    return tuple(at for at in splits if start - 2 <= at <= end + 3)


def _runs(fit: Fit, count: int) -> Iterator[tuple[int, int, float]]:
    """The start, end and size of each stretch over which the sum of the ramps moves one way."""
    curve = fit.rises @ shapes(fit.ramps, count)
    moves = np.diff(curve)
    moving = np.flatnonzero(np.abs(moves) > 1e-12).tolist()
    for _, run in groupby(moving, key=lambda at: moves[at] > 0):
        places = np.array(list(run))
        for part in np.split(places, np.flatnonzero(np.diff(places) > MARGIN) + 1):
            start, end = int(part[0]), int(part[-1]) + 1
            yield start, end, float(curve[end] - curve[start])

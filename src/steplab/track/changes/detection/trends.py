"""Chooses the ramps that a series needs beside its steps, or in place of them."""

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
"""The evidence that a ramp needs, and that each further ramp of the same curve needs."""
_STRAYS = {0.6: 0.08, 0.8: 0.2, 1.0: 0.2}
"""How far noise with so much memory may carry a timing. A smaller drift in it needs `_STRICT`."""
_MOST_BENDS = 3
_STEP = 15.0
"""What a step on a ramp needs to be reported apart from it."""
_LEAST_SIZE = 3.5
"""In standard deviations of one value around the fit."""
_JUMP = 6.0
_LASTS = 8
_MOST_RAMPS = 12
_MOST_VALUES, _MOST_STEPS = 400, 24
"""Beyond these a series is averaged in blocks, and its steps are taken as they are."""


@dataclass(frozen=True)
class RampTrend:
    """A stretch over which the level keeps moving one way."""

    start: int
    """The last place at the old level."""
    end: int
    """The first at the new."""
    before: float
    size: float
    """Without the steps in it that are reported themselves."""
    absorbs: tuple[int, ...] = ()
    """The steps that turned out to be a part of it."""


def trends_in(values: Floats, steps: Mapping[int, float]) -> list[RampTrend]:
    """`values` have no spikes. `steps` has the size of each step that was found, by its place."""
    if len(values) <= MARGIN + 2:
        return []
    if len(values) > _MOST_VALUES:
        return _of_long(values, steps)
    splits = sorted(steps) if len(steps) <= _MOST_STEPS else []
    rest = values if splits else values - _stepped(steps, len(values))
    return _shifted(_fitted(rest, splits, scatter(values)), 1, values - rest)


def _of_long(values: Floats, steps: Mapping[int, float]) -> list[RampTrend]:
    """Finds them in the means of blocks, then looks more closely at each short one."""
    sharp = {at: size for at, size in steps.items() if _is_sharp(values, at)}
    count, stepped = len(values), _stepped(sharp, len(values))
    width = math.ceil(count / _MOST_VALUES)
    starts = np.arange(0, count, width)
    means = np.add.reduceat(values - stepped, starts) / np.diff(starts, append=count)
    found: list[RampTrend] = []
    for rough in _shifted(_fitted(means, [], scatter(values), jumps=True), width, stepped):
        blurred = _within([at for at in steps if at not in sharp], rough.start, rough.end)
        closer = _closer(values, steps, replace(rough, absorbs=blurred))
        found += [each for each in closer if not found or each.start >= found[-1].end]
    return found


def _closer(values: Floats, steps: Mapping[int, float], rough: RampTrend) -> list[RampTrend]:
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
    """From blocks of values with something taken out, to the values themselves."""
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
    """`jumps` is for the means of blocks, in which a drift may be a single jump."""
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
        if not _rounds_a_step(steps, start, end, size)
    ]


def _misfit(residuals: Floats, noise: float, at: int) -> float:
    """By how much a straight ramp clearly misses a curve there."""
    near = residuals[max(0, at - 3) : at + 4]
    return median(near) * (abs(median(near)) > noise)


def _rounds_a_step(steps: Mapping[int, float], start: int, end: int, size: float) -> bool:
    """A figure that jumps often takes a few values to leave its level, or to settle."""
    near = _within(list(steps), start, end)
    return end - start <= 2 * _LASTS and any(abs(steps[at]) > abs(size) / 2 for at in near)


def _is_gradual(values: Floats, start: int, end: int, size: float, noise: float) -> bool:
    """Not if one jump has half of it, which was refused as a step, or if it does not last."""
    jump = np.abs(np.diff(values[max(0, start - 1) : end + 2])).max()
    if jump > max(abs(size) / 2, _JUMP * noise):
        return False
    reach = max(_LASTS, (end - start) // 4)
    near = values[max(0, start - reach) : end + reach + 1]
    reach = min(reach, len(near) // 3)
    return (median(near[-reach:]) - median(near[:reach])) / size > 0.4


def _is_sharp(values: Floats, split: int) -> bool:
    """Whether the values next to a step have most of the difference of those further away."""
    near, far = (
        median(values[split : split + reach]) - median(values[max(0, split - reach) : split])
        for reach in (2, 12)
    )
    return near * far >= 0.75 * far**2


def _is_flat(values: Floats, splits: list[int], noise: float) -> bool:
    """Most series are, and this tells it at a fraction of a fit's cost."""
    rest = np.concatenate([part - part.mean() for part in np.split(values, splits)])
    return bool(np.ptp(np.convolve(rest, np.full(5, 0.2), "valid")) <= _LEAST_SIZE * noise * 0.8)


def _improved(fitter: RampFitter, fit: Fit, blurred: list[int]) -> Fit | None:
    """With one more ramp if it earns its place. A curve may need several before any does."""
    tried = [_pruned(fitter, fitter.settled(each)) for each in _proposals(fitter, fit, blurred)]
    best = max(tried, key=lambda each: _surplus(fit, each), default=None)
    if best is None or _surplus(fit, best) >= 0:
        return best
    for _ in range(_MOST_BENDS):
        bent = _pruned(fitter, fitter.settled(fitter.with_another(best)))
        if best.cost - bent.cost < _USUAL[1] / 2 or not _one_way(bent, len(fit.ramps)):
            return None
        if _surplus(fit, best := bent) >= 0:
            return best
    return None


def _proposals(fitter: RampFitter, fit: Fit, blurred: list[int]) -> Iterator[Fit]:
    """A ramp beside the steps, in place of one that is blurred, and in place of all of those."""
    beside = fitter.with_another(fit)
    if beside.memory == 1 or fit.cost - beside.cost > _USUAL[0] / 2:
        yield beside
    doubtful = [at for at in blurred if at in fit.splits]
    groups = [[at] for at in doubtful] + [doubtful] * bool(doubtful)
    for number, group in enumerate(groups):
        without = fitter.fit([at for at in fit.splits if at not in group], fit.ramps)
        across = group[0] if number < len(doubtful) else None
        ramps = fitter.with_another(without, across).ramps
        if len(ramps) > len(fit.ramps):
            kept = [at for at in fit.splits if at not in _within(group, *ramps[-1])]
            yield fitter.settled(fitter.fit(kept, ramps))


def _pruned(fitter: RampFitter, fit: Fit) -> Fit:
    """Without the steps that its ramps explain."""
    for at in {at for ramp in fit.ramps for at in _within(list(fit.splits), *ramp)}:
        without = fitter.fit([other for other in fit.splits if other != at], fit.ramps)
        fit = without if without.cost - fit.cost < _STEP else fit
    return fit


def _surplus(old: Fit, new: Fit) -> float:
    """The evidence beyond what is needed. A ramp must clearly beat a single step in its place."""
    spared = _STEP * max(0, len(old.splits) - len(new.splits) - 1)
    added = new.rises[len(old.ramps) :]
    strays = _STRAYS.get(new.memory, 0) * min(2, len(added))
    first, further = _STRICT if abs(added.sum()) < min(strays, _STRAYS[1]) else _USUAL
    return old.cost - new.cost + spared - first - further * (len(added) - 1)


def _one_way(fit: Fit, first: int) -> bool:
    """Whether the ramps from this one on make a curve that hardly turns back."""
    ramps = fit.ramps[first:]
    moves = np.diff(fit.rises[first:] @ shapes(ramps, max(end for _, end in ramps) + 1))
    return bool(abs(moves.sum()) >= 0.8 * np.abs(moves).sum())


def _within(splits: list[int], start: int, end: int) -> tuple[int, ...]:
    """A ramp's corners pass for steps, so a few places beyond them count too."""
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

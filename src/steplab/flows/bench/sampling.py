"""How many steps to time, and in what order."""

import math
import time
from contextlib import ExitStack
from dataclasses import dataclass, field

from steplab.flows.bench.side import Side
from steplab.spec import stats
from steplab.spec.errors import CaseFailed

_BLOCK_S = 0.25
_TURN_S = 0.05
_REST_S = 0.015  # OpenMP's threads spin for a while after a step, on the other side's cores
_LEAST_S = 1.0  # noise comes and goes; a shorter look finds a tight interval by luck
_LEAST_STEPS = 10
_MOST_STEPS = 20_000
_FEWEST_WHEN_SLOW = 3
_BLOCK_ROUNDS = 4
_COMPARISON_BUDGET_S = 60.0  # a few per cent decide a comparison, and a shared machine hides them


@dataclass
class Pairs:
    """The step time of each side in each round."""

    alternation: str
    case: list[float] = field(default_factory=list)
    baseline: list[float] = field(default_factory=list)

    def speedup(self) -> stats.Estimate:
        return stats.ratio(self.baseline, self.case)


def sample_alone(side: Side) -> None:
    with side.running():
        _sample(side, side.controls.steps, side.budget)
        side.count_flops()


def alternate(case: Side, baseline: Side) -> Pairs:
    """Step by step where both sides fit in memory together, else block by block."""
    try:
        with ExitStack() as both:
            both.enter_context(case.running()).pause()
            if _has_room_for_twin(case):
                both.enter_context(baseline.running()).pause()
                if _within_limit(case, baseline):
                    return _by_steps(case, baseline)
    except CaseFailed as failure:
        if failure.status != "oom" or not case.warmup:
            raise
    case.forget()
    baseline.forget()
    return _by_blocks(case, baseline)


def _sample(side: Side, steps: int | None, budget: float) -> None:
    first, start = len(side.samples.steps), time.monotonic()
    budget = min(budget, side.time_left / 2)
    while (taken := len(side.samples.steps) - first) < (steps or _MOST_STEPS):
        if steps is None and _sampled_enough(side, first, time.monotonic() - start, budget):
            return
        side.sample(min(_steps_in(side, _BLOCK_S), (steps or _MOST_STEPS) - taken))


def _sampled_enough(side: Side, first: int, spent: float, budget: float) -> bool:
    samples = side.samples.since(first)
    if spent >= budget:
        return len(samples.steps) >= _FEWEST_WHEN_SLOW
    if spent < _LEAST_S or len(samples.steps) < _LEAST_STEPS + 2 * side.steps_read_ahead:
        return False
    return samples.estimate().spread * 100 <= side.controls.interval


def _steps_in(side: Side, seconds: float) -> int:
    """Between blocks a loader reads ahead for free, so a block outlasts what it can gain."""
    by_time = round(seconds / side.pace) if side.pace else 1
    return max(1, by_time, 2 * side.steps_read_ahead)


def _by_steps(case: Side, baseline: Side) -> Pairs:
    """A turn is one step, or as many as fill 50 ms. The order is ABBA, which cancels drift."""
    pairs, controls = Pairs("steps"), case.controls
    turns = [(case, pairs.case), (baseline, pairs.baseline)]
    each = controls.budget or _COMPARISON_BUDGET_S
    budget = min(2 * each, case.time_left / 2, baseline.time_left / 2)
    start = time.monotonic()
    while not _enough(pairs, case, time.monotonic() - start, budget):
        for side, times in turns:
            time.sleep(_REST_S)
            times.append(side.sample(_turn_length(side, case, baseline)).estimate().value)
            side.pause()
        turns.reverse()
    case.count_flops()
    baseline.count_flops()
    return pairs


def _turn_length(side: Side, *sides: Side) -> int:
    steps = side.controls.steps
    if steps is None:
        return _steps_in(side, _TURN_S)
    length = max(
        1, steps // _LEAST_STEPS, *(min(2 * s.steps_read_ahead, steps // 2) for s in sides)
    )
    return max(1, min(length, steps - len(side.samples.steps)))


def _enough(pairs: Pairs, case: Side, spent: float, budget: float) -> bool:
    controls, rounds = case.controls, len(pairs.case)
    if controls.steps is not None:
        return rounds >= 2 and len(case.samples.steps) >= controls.steps
    if rounds % 2 or rounds < _FEWEST_WHEN_SLOW:
        return False
    if spent >= budget:
        return True
    if rounds < _LEAST_STEPS or spent < 2 * _LEAST_S:
        return False
    # Looking again and again finds a tight interval by chance, so early on ask for half the width.
    wanted = controls.interval * min(1.0, 0.5 + spent / budget)
    return pairs.speedup().spread * 100 <= wanted


def _by_blocks(case: Side, baseline: Side) -> Pairs:
    """Each block starts its side afresh. Blocks are far apart, so the interval is wider."""
    pairs, controls = Pairs("blocks"), case.controls
    turns = [(baseline, pairs.baseline), (case, pairs.case)]
    steps = controls.steps and math.ceil(controls.steps / _BLOCK_ROUNDS)
    for _ in range(_BLOCK_ROUNDS):
        for side, times in turns:
            with side.running():
                first = len(side.samples.steps)
                _sample(side, steps, side.budget / _BLOCK_ROUNDS)
                times.append(side.samples.since(first).estimate().value)
                if side.flops is None:
                    side.count_flops()
        turns.reverse()
    return pairs


def _has_room_for_twin(case: Side) -> bool:
    """A guess, to spare the machine a wait for the out-of-memory that would else tell."""
    if case.case.setup.device != "cpu" or not case.latest:
        return True
    grown = zip(case.latest, case.prepared, strict=True)
    needed = sum(block.peak_bytes - prepared.idle_bytes for block, prepared in grown)
    return 1.2 * needed < case.latest[0].free_bytes


def _within_limit(*sides: Side) -> bool:
    """A memory limit stands for a device, which the two sides would have to share."""
    limit = sides[0].controls.memory_limit
    peaks = [max((block.peak_bytes for block in side.latest), default=0) for side in sides]
    return limit is None or sum(peaks) <= limit

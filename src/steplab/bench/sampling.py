"""How many steps of one case to time."""

import time

from steplab.bench.samples import LONGEST_PERIOD
from steplab.bench.timed_case import TimedCase

LEAST_S = 1.0  # noise comes and goes; a shorter look finds a tight interval by luck
LEAST_STEPS = 10
_BLOCK_S = 0.25
_MOST_STEPS = 20_000
_FEWEST_WHEN_SLOW = 3
_PATIENCE = 3  # default budgets, for a stall that may recur and would change the figure much
_MUCH = 0.1


def sample_alone(side: TimedCase) -> None:
    with side.running():
        sample(side, side.controls.steps, side.budget)
        side.count_flops()


def sample(side: TimedCase, steps: int | None, budget: float) -> None:
    """That many steps, or else until the interval is tight or the budget is spent.

    Only further steps of this process tell whether a stall recurs. So it may take the steps, or
    the time, that were meant for the case's later processes.
    """
    if steps is None:
        _sample_for(side, min(budget, side.time_left / 2))
        return
    total = side.controls.steps or len(side.samples.steps) + steps
    take(side, min(steps, total - len(side.samples.steps)))
    while (left := total - len(side.samples.steps)) and side.samples.recurring.undecided:
        side.sample(min(side.steps_in(_BLOCK_S), left))


def take(side: TimedCase, steps: int) -> None:
    """Exactly that many."""
    end = len(side.samples.steps) + steps
    while (left := end - len(side.samples.steps)) > 0:
        side.sample(min(side.steps_in(_BLOCK_S), left))


def _sample_for(side: TimedCase, budget: float) -> None:
    first, start = len(side.samples.steps), time.monotonic()
    while len(side.samples.steps) - first < _MOST_STEPS:
        if _enough(side, first, time.monotonic() - start, budget) and not _waits_for_stall(side):
            return
        side.sample(side.steps_in(_BLOCK_S))


def _enough(side: TimedCase, first: int, spent: float, budget: float) -> bool:
    taken = len(side.samples.steps) - first
    if spent >= budget:
        return taken >= _FEWEST_WHEN_SLOW
    if spent < LEAST_S or taken < LEAST_STEPS + 2 * side.steps_read_ahead:
        return False
    if side.samples.in_a_row < LONGEST_PERIOD:
        return False
    return side.samples.since(first).long_run().spread * 100 <= side.controls.interval


def _waits_for_stall(side: TimedCase) -> bool:
    if not side.samples.recurring.undecided:
        return False
    is_large = side.samples.long_run().spread > _MUCH
    patience = side.budget * (_PATIENCE if is_large and not side.controls.budget else 1)
    return side.timed_s < min(patience, side.time_left)

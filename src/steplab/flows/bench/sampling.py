"""How many steps of one case to time."""

import time

from steplab.flows.bench.side import Side

LEAST_S = 1.0  # noise comes and goes; a shorter look finds a tight interval by luck
LEAST_STEPS = 10
_BLOCK_S = 0.25
_MOST_STEPS = 20_000
_FEWEST_WHEN_SLOW = 3


def sample_alone(side: Side) -> None:
    with side.running():
        sample(side, side.controls.steps, side.budget)
        side.count_flops()


def sample(side: Side, steps: int | None, budget: float) -> None:
    """That many steps, or else until the interval is tight or the budget is spent."""
    first, start = len(side.samples.steps), time.monotonic()
    budget = min(budget, side.time_left / 2)
    while (taken := len(side.samples.steps) - first) < (steps or _MOST_STEPS):
        if steps is None and _enough(side, first, time.monotonic() - start, budget):
            return
        side.sample(min(side.steps_in(_BLOCK_S), (steps or _MOST_STEPS) - taken))


def _enough(side: Side, first: int, spent: float, budget: float) -> bool:
    samples = side.samples.since(first)
    if spent >= budget:
        return len(samples.steps) >= _FEWEST_WHEN_SLOW
    if spent < LEAST_S or len(samples.steps) < LEAST_STEPS + 2 * side.steps_read_ahead:
        return False
    return samples.estimate().spread * 100 <= side.controls.interval

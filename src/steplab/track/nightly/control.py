"""The control: a fixed piece of CPU work, timed between a case's steps, that shows machine speed.

It runs in the coordinator and without torch, so no change to the code under test affects it. Never
change the work that it does: stored histories compare its time across nights.
"""

import statistics
import time
from functools import cache

import numpy as np
from numpy.typing import NDArray

from steplab.bench import StepSamples, TimedCase
from steplab.core.case import Case
from steplab.run.command import TaskWorkers

_REPEATS = 3


class TimedWithControl(TimedCase):
    """After each batch of timed steps, pauses the case's workers and times the control."""

    def __init__(self, case: Case, workers: TaskWorkers) -> None:
        super().__init__(case, workers)
        self._controls_s: list[float] = []

    def sample(self, count: int) -> StepSamples:
        samples = super().sample(count)
        self.pause()
        self._controls_s += [_control() for _ in range(_REPEATS)]
        return samples

    @property
    def control_ms(self) -> float:
        return round(statistics.median(self._controls_s) * 1000, 6)

    @property
    def waited(self) -> float:
        """The share of the timed steps that the worst rank spent waiting for a CPU core."""
        seconds = sum(ranks[0].ends[-1] for ranks in self.timed)
        core_wait = sum(max(block.core_wait_s for block in ranks) for ranks in self.timed)
        return round(min(1.0, core_wait / seconds), 4)


@cache
def _arrays() -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]:
    return np.ones(16_384, np.float32), np.ones(16_384, np.float32), np.ones(2**20, np.float32)


def _control() -> float:
    """Takes about 2 ms, and uses what a training step uses: interpreter, arithmetic and memory."""
    small, other, large = _arrays()
    start = time.perf_counter()
    table = {}
    for number in range(8000):
        table[number & 255] = abs(number - 4000)
    for _ in range(100):
        np.multiply(small, other, out=small)
        np.sqrt(small, out=other)
    for _ in range(2):
        np.negative(large, out=large)
    return time.perf_counter() - start

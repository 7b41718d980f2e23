"""A fixed piece of work, timed in turns with a case, that tells how fast the machine is tonight.

It runs in the coordinator and without torch, so that no change to the code under test can move it.
Stored histories depend on its length: it must never change.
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
    """After each of its turns, stops its workers and times the control."""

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
        """The share of the timed steps that the worst rank spent waiting for a core."""
        seconds = sum(ranks[0].ends[-1] for ranks in self.timed)
        queued = sum(max(block.queued for block in ranks) for ranks in self.timed)
        return round(min(1.0, queued / seconds), 4)


@cache
def _arrays() -> tuple[NDArray[np.float32], NDArray[np.float32], NDArray[np.float32]]:
    return np.ones(16_384, np.float32), np.ones(16_384, np.float32), np.ones(2**20, np.float32)


def _control() -> float:
    """About 2 ms, of what a step is made of: the interpreter, arithmetic and memory."""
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

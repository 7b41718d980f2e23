"""A case that is being timed: its workers, and the samples that they have sent."""

import dataclasses
import random
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Any

from msgspec.structs import replace

from steplab.bench.samples import StepSamples
from steplab.bench.timings import (
    COMPOSED_FROM,
    FlopCount,
    PreparedRank,
    TimedSteps,
    composed_length,
)
from steplab.core.case import Case
from steplab.core.controls import COMPOSE_ABOVE
from steplab.core.errors import CaseFailed
from steplab.run.command import TaskWorkers
from steplab.run.processes.launcher import WorkerGroup

_BUDGET_S = 10.0
_MAX_WARMUP = 40  # enough for a loss scaler to halve its way down from 2**16


class TimedCase:
    """The samples outlive the workers, so the case can be launched again to add more.

    Workers run steps in blocks: one call times several consecutive steps.
    """

    def __init__(self, case: Case, workers: TaskWorkers, is_baseline: bool = False) -> None:
        self.case, self.controls = case, workers.controls
        self._workers, self._is_baseline = workers, is_baseline
        self.accum = case.setup.accum or 1
        self.budget = self.controls.budget or _BUDGET_S
        self.samples = StepSamples()
        self.micro_batches = self.accum
        self.has_started = False
        self._busy = 0.0
        self._number = 0
        self.prepared: list[PreparedRank] = []
        self.warmup: list[list[TimedSteps]] = []
        """The warm-up blocks of the first launch. Each has a report from every rank."""
        self.timed: list[list[TimedSteps]] = []
        self.flops: float | None = None
        self.flops_notes: list[str] = []
        self.latest: list[TimedSteps] = []
        self.seconds_per_step = 0.0
        """Wall time per step in the latest block. For a composed step, that of the shortened
        one."""

    @contextmanager
    def running(self) -> Iterator["TimedCase"]:
        """Starts the workers and warms them up."""
        controls = replace(self.controls, timeout=max(self.time_left, 0.001))
        with dataclasses.replace(self._workers, controls=controls).start(self.case) as worker_group:
            self._worker_group: WorkerGroup = worker_group
            self._number = 0
            pickled = self._workers.objects.get(self.case.workload)
            self.prepared = self._call("prepare", self.case, pickled, controls.memory_limit)
            self.samples.composed = self._composes()
            self.micro_batches = COMPOSED_FROM if self.samples.composed else self.accum
            warmup = self._warm_up()
            self.warmup, self.has_started = self.warmup or warmup, True
            yield self

    def _composes(self) -> bool:
        """Whether to time shortened steps and extrapolate. That would be wrong where micro-batches
        overlap, as they do in a pipeline or with a loader that prefetches."""
        compose = self.controls.compose
        wanted = self.accum > COMPOSE_ABOVE if compose is None else compose
        overlap = self.case.setup.pp > 1 or self.prepared[0].queued_batches
        return wanted and self.accum > COMPOSED_FROM and not overlap

    @property
    def time_left(self) -> float:
        """Seconds until the case times out."""
        return self.controls.timeout - self._busy

    @property
    def timed_s(self) -> float:
        return sum(ranks[0].ends[-1] for ranks in self.timed)

    @property
    def steps_read_ahead(self) -> int:
        return -(-(self.prepared[0].queued_batches or 0) // self.micro_batches)

    def steps_in(self, seconds: float) -> int:
        """How many steps to put in a block of about `seconds`. A loader prefetches between blocks,
        untimed, so a block has at least twice as many steps as it can prefetch."""
        by_time = round(seconds / self.seconds_per_step) if self.seconds_per_step else 1
        return self.vary_block_length(max(1, by_time, 2 * self.steps_read_ahead))

    def vary_block_length(self, count: int) -> int:
        """Adds a few steps at random. A block's first step runs with cold caches, which would look
        like a periodic cost if all blocks had the same length."""
        return count + (count > 1) * random.Random(len(self.timed)).randrange(2 + count // 4)

    def sample(self, count: int) -> StepSamples:
        """Times that many steps, and returns them."""
        blocks = self._run(count)
        self.timed.append(blocks)
        first = len(self.samples.steps)
        steps, numbers = _durations(blocks), range(self._number - count, self._number)
        # Ranks wait for each other, so the step waits for data as long as the worst rank does.
        waits = max((block.waits for block in blocks), key=sum)
        if self.samples.composed:
            middle_times = max((block.middle_times for block in blocks), key=sum)
            lengths = [composed_length(number) for number in numbers]
            parts = zip(steps, middle_times, lengths, strict=True)
            steps = [step + (self.accum - length) * middle for step, middle, length in parts]
            waits = [wait * self.accum / n for wait, n in zip(waits, lengths, strict=True)]
        self.samples.numbers += numbers
        self.samples.core_waits += [max(block.core_wait_s for block in blocks)] * count
        self.samples.steps += steps
        self.samples.waits += [min(pair) for pair in zip(waits, steps, strict=True)]
        return self.samples.since(first)

    def discard_samples(self) -> None:
        """Drops the samples, because they were taken while the other side was using up the
        memory."""
        self.samples, self.timed = StepSamples(composed=self.samples.composed), []

    def pause(self) -> None:
        """Suspends the workers until the next call, so that their threads and loaders do not run
        during the other side's turn."""
        self._worker_group.pause()

    def count_flops(self) -> None:
        """Call this after timing. If it fails, the result only lacks FLOP/s."""
        try:
            ranks: list[FlopCount] = self._worker_group.call("flops")
        except CaseFailed as failure:
            self.flops_notes = [
                f"FLOP/s is missing, because counting FLOPs ended with status {failure.status}"
            ]
            return
        self.flops = sum(rank.count for rank in ranks)
        self.flops_notes = list(dict.fromkeys(note for rank in ranks for note in rank.notes))

    def _warm_up(self) -> list[list[TimedSteps]]:
        if self.controls.warmup is not None:
            return [self._run(1) for _ in range(self.controls.warmup)]
        # The first step compiles, and DDP rebuilds its buckets in the second.
        done = [self._run(1), self._run(1)]
        while len(done) < _MAX_WARMUP + self.steps_read_ahead and not self._is_warm(done):
            done.append(self._run(1))
        return done

    def _is_warm(self, done: list[list[TimedSteps]]) -> bool:
        if any(block.graphs or block.skipped for block in done[-1]):
            return False
        if len(done) <= self.steps_read_ahead + 1:  # prefetched batches would hide a slow loader
            return False
        times = [_durations(blocks)[0] for blocks in done[1:]]
        if sum(times) > self.budget / 4:
            return True
        return len(times) > 1 and times[-1] > 0.9 * min(times[:-1])

    def _run(self, count: int) -> list[TimedSteps]:
        self.latest = self._call("steps", count, self.micro_batches)
        self._number += count
        self.seconds_per_step = statistics.fmean(_durations(self.latest))
        return self.latest

    def _call(self, method: str, *arguments: object) -> list[Any]:
        start = time.monotonic()
        try:
            return self._worker_group.call(method, *arguments)
        except CaseFailed as failure:
            raise failure.of_baseline() if self._is_baseline else failure from None
        finally:
            self._busy += time.monotonic() - start


def _durations(blocks: list[TimedSteps]) -> list[float]:
    """The time between the ends of consecutive steps, where a step ends when its last rank does.
    Taking each step's slowest rank instead would count a delay on one rank twice."""
    ends = [max(ends) for ends in zip(*(block.ends for block in blocks), strict=True)]
    return [end - start for start, end in pairwise([0.0, *ends])]

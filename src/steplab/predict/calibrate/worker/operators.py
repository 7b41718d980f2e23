"""Times single operators in the state in which a step finds them.

An operator that is run again and again has its code and data in the nearest caches, and is faster
than in any step. So a group of them take turns, which also spreads each one's samples over time.
The first turn is not counted: there oneDNN and cuDNN choose and generate their kernels.

A machine's pace can change within a second, as when a host puts two virtual cores on one real
core. A yardstick is therefore read between the turns, and times are given at its best pace.
"""

import gc
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from steplab.core.errors import Unsupported
from steplab.predict.calibrate.worker.rates import ReferenceWork, gflops, keep_freed_memory
from steplab.predict.calibrate.worker.shrink import footprint, shrunk
from steplab.predict.operators import Operator
from steplab.predict.recording.rebuild import rebuild
from steplab.sim.hardware.processor import STEADY, TimedOperators
from steplab.train.meters import meter_for, queued_seconds
from steplab.train.precision import Precision

_GROUP_BYTES = {"cpu": 200e6, "cuda": 4e9}
_LONGEST_S = 0.08
_LEAST_TURNS, _MOST_TURNS = 3, 7  # in few turns no product in place becomes denormal or infinite
_TURNS_S = 0.1
_CROWDED = 0.1
_MEMORY_BOUND = 0.6  # the power of the yardstick's slowdown that other work than arithmetic shares
_GPU_REPEATS = 3
_FAILURES = (Unsupported, RuntimeError, ValueError, TypeError, IndexError, KeyError, MemoryError)


class _Entry(NamedTuple):
    place: int
    operator: Operator
    scale: float


class _Turn(NamedTuple):
    seconds: dict[int, float]
    """By place."""
    before_us: float
    after_us: float


class OperatorTimer:
    """Changes how this process allocates, which must run no step afterwards."""

    def __init__(self, device: torch.device) -> None:
        keep_freed_memory()
        self._device, self._meter = device, meter_for(device.type)
        self._most_bytes = min(_GROUP_BYTES[device.type], self._meter.free_bytes() / 4)
        self._most_flops = gflops(device) * 1e9 * _LONGEST_S
        self._yardstick = ReferenceWork(device)
        self._turn = self._turn_on_gpu if device.type == "cuda" else self._turn_on_cpu

    @torch.no_grad()
    def time(
        self, operators: Sequence[Operator], budget: float, known_us: float | None
    ) -> TimedOperators:
        """Stops after the first of them if `budget` seconds leave no time for the rest. `known_us`
        is the yardstick's best time so far."""
        count, turns = len(operators), []
        queued, start = queued_seconds(), time.monotonic()
        gc.disable()
        for group in self._groups(operators):
            if group and time.monotonic() - start > budget:
                count = group[0].place
                break
            with warnings.catch_warnings(action="ignore"):
                turns += self._take_turns(group)
        gc.enable()
        crowded = queued_seconds() - queued > _CROWDED * (time.monotonic() - start)
        readings = sorted(turn.after_us for turn in turns)
        best_us = min(readings[len(readings) // 10], known_us or math.inf)
        seconds = [
            _at_best(op, place, turns, best_us) for place, op in enumerate(operators[:count])
        ]
        return TimedOperators(seconds, best_us, statistics.median(readings), crowded)

    def _groups(self, operators: Sequence[Operator]) -> Iterator[list[_Entry]]:
        group: list[_Entry] = []
        held = 0
        for place, op in enumerate(operators):
            if smaller := shrunk(op, self._most_bytes, self._most_flops):
                size = footprint(smaller[0])
                if group and held + size > self._most_bytes:
                    yield group
                    group, held = [], 0
                group.append(_Entry(place, *smaller))
                held += size
        yield group

    def _take_turns(self, group: list[_Entry]) -> list[_Turn]:
        runs: dict[str, dict[_Entry, Callable[[], Any]]] = {}
        for entry in group:
            precision = "tf32" if entry.operator.dtype == "tf32" else "fp32"
            # Made-up values do not suit every operator.
            with suppress(*_FAILURES), Precision(precision, self._device).flags():
                run = rebuild(entry.operator, self._device)
                run()
                runs.setdefault(precision, {})[entry] = run
        turns: list[_Turn] = []
        start, after_us = time.monotonic(), self._yardstick.read()
        while len(turns) < _LEAST_TURNS or (
            len(turns) < _MOST_TURNS and time.monotonic() - start < _TURNS_S
        ):
            times: list[tuple[_Entry, float]] = []
            for precision, own in runs.items():  # only a flag tells tf32 from fp32
                with Precision(precision, self._device).flags():
                    times += zip(own, self._turn(list(own.values())), strict=True)
            before_us, after_us = after_us, self._yardstick.read()
            turns.append(_Turn({e.place: took * e.scale for e, took in times}, before_us, after_us))
        return turns

    def _turn_on_cpu(self, runs: list[Callable[[], Any]]) -> list[float]:
        times = []
        for run in runs:
            start = time.perf_counter()
            run()
            times.append(time.perf_counter() - start)
        return times

    def _turn_on_gpu(self, runs: list[Callable[[], Any]]) -> list[float]:
        """A product keeps the device busy while the host launches, so no launch is counted."""
        busy, marks = torch.ones(3072, 3072, device=self._device), []
        for run in runs:
            busy.mm(busy)
            start = self._meter.mark()
            for _ in range(_GPU_REPEATS):
                run()
            marks.append((start, self._meter.mark()))
        self._meter.now()
        return [self._meter.between(*pair) / _GPU_REPEATS for pair in marks]


def _at_best(op: Operator, place: int, turns: list[_Turn], best_us: float) -> float | None:
    """From the undisturbed turns, or else from the others less their disturbance."""
    own = [turn for turn in turns if place in turn.seconds]
    steady = [t.seconds[place] for t in own if max(t.before_us, t.after_us) < STEADY * best_us]
    if len(steady) > 1:
        return statistics.median_low(steady)
    power = 1 if op.flops else _MEMORY_BOUND
    slow = (max(1.0, (turn.before_us + turn.after_us) / 2 / best_us) for turn in own)
    times = [turn.seconds[place] / by**power for turn, by in zip(own, slow, strict=True)]
    return statistics.median(times) if times else None

"""Times single operators in the state in which a step finds them.

An operator that is run again and again has its code and data in the nearest caches, and is faster
than in any step. So a group of them take turns, which also spreads each one's samples over time.
The first turn is not counted: there oneDNN and cuDNN choose and generate their kernels.
"""

import gc
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch

from steplab.jobs.calibrate.rates import Yardstick, gflops, keep_freed_memory
from steplab.jobs.calibrate.shrink import footprint, shrunk
from steplab.spec.errors import Unsupported
from steplab.spec.operators import Operator
from steplab.spec.processor import Timed
from steplab.train.meters import meter_for, queued_seconds
from steplab.train.precision import Precision
from steplab.train.recording.rebuild import rebuild

_GROUP_BYTES = {"cpu": 200e6, "cuda": 4e9}
_LONGEST_S = 0.08
_LEAST_TURNS, _MOST_TURNS = 3, 7  # in few turns no product in place becomes denormal or infinite
_TURNS_S = 0.1
_CROWDED = 0.1
_GPU_REPEATS = 3
_FAILURES = (Unsupported, RuntimeError, ValueError, TypeError, IndexError, KeyError, MemoryError)


class _Entry(NamedTuple):
    place: int
    operator: Operator
    scale: float


class Stopwatch:
    """Changes how this process allocates, which must run no step afterwards."""

    def __init__(self, device: torch.device) -> None:
        keep_freed_memory()
        self._device, self._meter = device, meter_for(device.type)
        self._most_bytes = min(_GROUP_BYTES[device.type], self._meter.free_bytes() / 4)
        self._most_flops = gflops(device) * 1e9 * _LONGEST_S
        self._turn = self._turn_on_gpu if device.type == "cuda" else self._turn_on_cpu

    @torch.no_grad()
    def time(self, operators: Sequence[Operator], budget: float) -> Timed:
        """Stops after the first of them if `budget` seconds leave no time for the rest."""
        found: list[float | None] = [None] * len(operators)
        yardstick, queued, start = Yardstick(self._device), queued_seconds(), time.monotonic()
        tf32 = any(op.dtype == "tf32" for op in operators)
        precision = Precision("tf32" if tf32 else "fp32", self._device)
        yardstick.read()
        gc.disable()
        for group in self._groups(operators):
            if group and time.monotonic() - start > budget:
                del found[group[0].place :]
                break
            with warnings.catch_warnings(action="ignore"), precision.flags():
                for entry, seconds in self._time_group(group):
                    found[entry.place] = seconds * entry.scale
            yardstick.read()
        gc.enable()
        crowded = queued_seconds() - queued > _CROWDED * (time.monotonic() - start)
        return Timed(found, yardstick.us, crowded)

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

    def _time_group(self, group: list[_Entry]) -> Iterator[tuple[_Entry, float]]:
        runs = {}
        for entry in group:
            with suppress(*_FAILURES):  # made-up values do not suit every operator
                run = rebuild(entry.operator, self._device)
                run()
                runs[entry] = run
        turns, start = [], time.monotonic()
        while len(turns) < _LEAST_TURNS or (
            len(turns) < _MOST_TURNS and time.monotonic() - start < _TURNS_S
        ):
            turns.append(self._turn(list(runs.values())))
        return zip(runs, map(statistics.median, zip(*turns, strict=True)), strict=True)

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

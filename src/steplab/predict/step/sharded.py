"""The program of a rank under FSDP2, as the Trainer runs it.

Every micro-batch all-gathers each block twice, and reduce-scatters its gradients. The forward pass
has no explicit prefetch, but the host runs ahead, by at most one gather. In the backward pass each
unit prefetches the next. On a CPU all these collectives block.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np
from msgspec.structs import replace

from steplab.core.precisions import PRECISIONS
from steplab.core.setup import Setup
from steplab.predict.recorded_step import RecordedParameter, Recording, UnitSpan
from steplab.predict.step.cost_table import CostedRecording
from steplab.predict.step.replicas import ReplicaTransfers, running_total
from steplab.predict.step.timeline import DeviceMark, HostWork, Program, WaitForTransfer

# The assumed time of one of FSDP2's hooks in Python.
_HOOK_SECONDS = 200e-6
_HOOK_SECONDS_PER_PARAMETER = 25e-6
_FOLDED_BUFFER_BYTES = 2**14  # up to this size, the Trainer sends the buffers with the loss


class SimulatedUnit:
    """Parameters that are gathered together. One is padded if no dimension of it divides."""

    def __init__(
        self, parameters: Sequence[RecordedParameter], transfers: ReplicaTransfers
    ) -> None:
        self.parameters, self._transfers = parameters, transfers
        dp = transfers.cluster.dp
        self.whole = sum(_padded(each, dp) for each in parameters)
        self.gradients = sum(_padded(each, dp) for each in parameters if each.trained)
        self.hook = HostWork(_HOOK_SECONDS + _HOOK_SECONDS_PER_PARAMETER * len(parameters))

    def gather(self, after: object = None) -> Program:
        return self._transfer("gather", "all_gather", self.whole, after)

    def arrival(self) -> Program:
        """Waits for the gather, and copies from its buffer into the parameters."""
        copy = self._transfers.cost_table.copies(
            "copy out of gather", [2 * self.whole] * bool(self.whole)
        )
        return [*self._wait("gather", self.whole), copy]

    def scatter(self, adds: bool) -> Program:
        cost_table, size = self._transfers.cost_table, self.gradients
        moved = [2 * size, *[3 * size / self._transfers.cluster.dp] * adds] if size else []
        start = self._transfer("scatter", "reduce_scatter", size)
        return [cost_table.copies("copy into scatter", moved), *start]

    def scattered(self) -> Program:
        return self._wait("scatter", self.gradients)

    def _transfer(self, key: str, kind: str, size: float, after: object = None) -> Program:
        if not size:
            return []
        if self._transfers.cluster.gpu:
            return self._transfers.start(key, kind, size, after)
        return self._transfers.blocking(kind, size)

    def _wait(self, key: str, size: float) -> Program:
        return [WaitForTransfer(key)] if size and self._transfers.cluster.gpu else []


def _padded(parameter: RecordedParameter, dp: int) -> float:
    if any(size % dp == 0 for size in parameter.shape):
        return parameter.bytes
    rows = parameter.shape[0] if parameter.shape else 1
    return parameter.bytes * (math.ceil(rows / dp) * dp / rows) if rows else 0.0


class ShardedStep:
    """No gradient outlives its unit's backward pass, so every micro-batch runs like the first."""

    def __init__(
        self, costed: CostedRecording, transfers: ReplicaTransfers, setup: Setup, accum: int
    ) -> None:
        self._costed, self._transfers, self._accum = costed, transfers, accum
        recording = costed.recording
        self._units = [
            SimulatedUnit([recording.parameters[index] for index in unit.parameters], transfers)
            for unit in recording.units
        ]
        self._trains = setup.mode != "infer"
        blocks = [span for span in recording.first.spans if span.unit]
        self._forward = [span for span in blocks if not span.backward]
        self._backward = _without_overlap([span for span in blocks if span.backward])
        self._first = self._micro_batch(adds=False)
        self._later = self._micro_batch(adds=True) if accum > 1 else []
        self._end = transfers.blocking("all_reduce", 8)
        if self._trains:
            rest = _unsharded(recording)
            buffers = recording.buffer_bytes * (recording.buffer_bytes > _FOLDED_BUFFER_BYTES)
            self._end = transfers.flat(rest) + transfers.finish(rest, buffers)
        self._end.append(costed.update(accum).times.part(1 / setup.dp))
        if self._trains and (setup.clip_norm or PRECISIONS[setup.precision].first_loss_scale):
            self._end += transfers.blocking("all_reduce", 8)

    def program(self, micro_batches: int) -> Program:
        return self._first + self._later * (micro_batches - 1) + self._end

    def _micro_batch(self, adds: bool) -> Program:
        before: dict[int, Program] = defaultdict(list)
        root = self._units[0]
        before[0] += [DeviceMark(1), root.hook, *root.gather(), *root.arrival(), DeviceMark(0)]
        for number, span in enumerate(self._forward, 1):
            unit = self._units[span.unit]
            before[span.start] += [unit.hook, *unit.gather(after=number % 2)]
            before[span.start] += [*unit.arrival(), DeviceMark(number % 2)]
        if self._trains:
            self._add_backward(before, adds)
        return self._transfers.with_transfers(self._costed.first, before)

    def _add_backward(self, before: dict[int, Program], adds: bool) -> None:
        """A unit's gradients are copied only after the previous reduce-scatter has freed its
        buffer."""
        calls = self._costed.recording.first.calls
        start = next((i for i, call in enumerate(calls) if call.phase == "backward"), len(calls))
        root = self._units[0]
        units = [self._units[span.unit] for span in self._backward]
        before[start] += [root.hook, *(units[0].gather() if units else [])]
        pending: Program = []
        for span, (unit, following) in zip(self._backward, pairwise([*units, None]), strict=True):
            assert unit is not None
            before[span.start] += [unit.hook, *unit.arrival()]
            before[span.start] += following.gather() if following else []
            before[span.stop] += [unit.hook, *pending, *unit.scatter(adds)]
            pending = unit.scattered()
        before[len(calls)] += [root.hook, *pending, *root.scatter(adds), *root.scattered()]

    def peak_bytes(self) -> float:
        recording, dp = self._costed.recording, self._transfers.cluster.dp
        split = [each for unit in self._units for each in unit.parameters]
        elsewhere = sum((p.bytes + p.state_bytes) * (1 - _share(p, dp)) for p in split)
        resident = recording.resident_bytes - elsewhere
        shards = sum(unit.gradients for unit in self._units) / dp
        update = self._costed.update(self._accum).places["peak"].max(initial=0)
        update -= sum(each.gradient_bytes for each in recording.parameters)
        return resident + max(self._held_in_passes(shards), shards + max(0, update) / dp)

    def _held_in_passes(self, shards: float) -> float:
        root, dp = self._units[0], self._transfers.cluster.dp
        held = self._costed.first.places["peak"] + root.whole
        last = {span.unit: span.stop for span in self._backward}
        gone = {p: stop for unit, stop in last.items() for p in self._units[unit].parameters}
        scattered = running_total(len(held), gone)
        held += (shards if self._accum > 1 else scattered / dp) - scattered
        # Besides a block's weights, a rank holds the buffer of one gather.
        for span in (*self._forward, *self._backward):
            held[span.start : span.stop] += self._in_flight(span)
        ending = self._costed.first.places["after"][-1:] - scattered[-1:] + shards + root.gradients
        return float(np.concatenate([held, ending, [2 * root.whole]]).max())

    def _in_flight(self, span: UnitSpan) -> float:
        unit = self._units[span.unit]
        return 2 * unit.whole + (unit.gradients if span.backward else 0)


def _without_overlap(spans: list[UnitSpan]) -> list[UnitSpan]:
    """Trims the spans, since the Trainer ends a unit's backward pass before the next one begins."""
    ends = [min(span.stop, following.start) for span, following in pairwise(spans)]
    return [replace(span, stop=end) for span, end in zip(spans, ends, strict=False)] + spans[-1:]


def _share(parameter: RecordedParameter, dp: int) -> float:
    """Rank 0's share of a parameter, which is the largest."""
    return _padded(parameter, dp) / dp / parameter.bytes if parameter.bytes else 0.0


def _unsharded(recording: Recording) -> list[RecordedParameter]:
    sharded = {index for unit in recording.units for index in unit.parameters}
    return [each for index, each in enumerate(recording.parameters) if index not in sharded]

"""Gives each call of a recording its time on the host and on the device."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from steplab.predict.kernels import HardwareCosts
from steplab.predict.operators import Collective, Operator
from steplab.predict.recorded_step import RecordedCall, RecordedMicroBatch, Recording
from steplab.predict.step.costed_calls import CALL, PHASES, CostedCalls
from steplab.predict.step.host import HostCosts
from steplab.sim.events import Array
from steplab.sim.hardware.overheads import Overheads

_PLACE = np.dtype(
    [("segment", np.int64), ("peak", float), ("after", float), ("weights_only", bool)]
)
_MOST_SHAPES = 3


class CostTableRow(NamedTuple):
    """One distinct operator, with its time on the device."""

    name: str
    kind: str
    shapes: str
    dtype: str
    seconds: float
    source: str


class CostedPass(NamedTuple):
    """A micro-batch or the update."""

    times: CostedCalls
    places: Array
    """Each call's `segment`, `peak`, `after` and `weights_only`."""
    collectives: dict[int, Collective]
    """The collectives that the workload itself calls, by the index of the call."""
    awaited: dict[int, int]
    """For each asynchronous collective, the first call that needs its result."""


class CostedRecording(NamedTuple):
    recording: Recording
    first: CostedPass
    later: CostedPass
    updates: tuple[CostedPass, CostedPass]
    """After one micro-batch, and after several."""

    def update(self, micro_batches: int) -> CostedPass:
        return self.updates[micro_batches > 1]

    def micro_batch(self, index: int) -> CostedPass:
        return self.later if index else self.first


class CostTable:
    """`slowdown` multiplies the times, for ranks that slow each other."""

    def __init__(self, costs: HardwareCosts, overheads: Overheads | None, slowdown: float) -> None:
        self.costs, self.slowdown = costs, slowdown
        self.gpu = costs.profile.device == "cuda"
        self.items: list[CostTableRow] = []
        self._host = HostCosts(overheads, self.gpu)
        self._numbers: dict[Operator | tuple[str, float], int] = {}
        self._costed: dict[int, CostedRecording] = {}

    def of(self, recording: Recording) -> CostedRecording:
        # A recording is not hashable. The cache keeps it alive, so its id is never reused.
        if id(recording) not in self._costed:
            numbers = [self._number(op) for op in recording.operators]
            updates = (RecordedMicroBatch(recording.update_after(count), []) for count in (1, 2))
            first, later, update, accumulated = (
                self._calls(part, recording.operators, numbers)
                for part in (recording.first, recording.later, *updates)
            )
            self._costed[id(recording)] = CostedRecording(
                recording, first, later, (update, accumulated)
            )
        return self._costed[id(recording)]

    def copies(self, name: str, moved: Iterable[float]) -> CostedCalls:
        """The copies that steplab or torch make around a transfer. `moved` has the bytes
        of each."""
        launch = self._host.of(name).t4
        rows = []
        for size in moved:
            if (name, size) not in self._numbers:
                part = self.costs.profile.parts.get("memory")
                source = part.source if part else "datasheet" if self.gpu else "fallback"
                seconds = self.costs.stream(size) * self.slowdown
                self._add(
                    (name, size), CostTableRow(name, "copy", f"{size:,.0f} B", "", seconds, source)
                )
            number = self._numbers[name, size]
            seconds = self.items[number].seconds
            rows.append((number, PHASES.index("gradients"), seconds, 1, launch, 0.0, 0.0, False))
        return CostedCalls(np.array(rows, CALL))

    def _number(self, op: Operator) -> int:
        if op not in self._numbers:
            cost = self.costs.operator(op)
            seconds = cost.seconds * self.slowdown
            self._add(
                op,
                CostTableRow(op.short_name, op.kind, _shapes(op), op.dtype, seconds, cost.source),
            )
        return self._numbers[op]

    def _add(self, key: Operator | tuple[str, float], item: CostTableRow) -> None:
        self._numbers[key] = len(self.items)
        self.items.append(item)

    def _calls(
        self, part: RecordedMicroBatch, operators: list[Operator], numbers: list[int]
    ) -> CostedPass:
        calls = part.calls
        table = np.zeros(len(calls), CALL)
        ops = [operators[call.operator] for call in calls]
        table["operator"] = [numbers[call.operator] for call in calls]
        table["phase"] = [PHASES.index(call.phase) for call in calls]
        table["seconds"] = [self.items[number].seconds for number in table["operator"].tolist()]
        table["launches"] = [op.launches for op in ops]
        table["waits"] = [op.waits for op in ops]
        host = np.array(self._host_times(calls, ops)).reshape(-1, 3)
        table["before"], table["during"], table["after"] = host.T * (
            1 if self.gpu else self.slowdown
        )
        places = [(call.segment, call.peak, call.after, call.weights_only) for call in calls]
        collectives = {i: op.sizes for i, op in enumerate(ops) if isinstance(op.sizes, Collective)}
        return CostedPass(CostedCalls(table), np.array(places, _PLACE), collectives, part.awaited)

    def _host_times(
        self, calls: Sequence[RecordedCall], ops: Sequence[Operator]
    ) -> list[list[float]]:
        """Each call's host time before, during and after its launches. `OperatorOverheads` explains
        t1 to t5."""
        times = [[0.0, 0.0, 0.0] for _ in calls]
        starts = [index for index, call in enumerate(calls) if call.opens or not index]
        for start, stop in pairwise([*starts, len(calls)]):
            spent = self._host.of(calls[start].top)
            launching = [i for i in range(start, stop) if ops[i].launches and not calls[i].repeated]
            times[start][0] = spent.t1 + (0 if launching else spent.whole)
            for index in launching:
                times[index][0] += spent.t4 + (spent.t2 if index == launching[0] else spent.t5)
                times[index][1] = (ops[index].launches - 1) * (spent.t4 + spent.t5)
            times[stop - 1][2] = spent.t3 if launching else 0
        _add_recomputation(calls, times)
        return times


def _add_recomputation(calls: Sequence[RecordedCall], times: list[list[float]]) -> None:
    """Adds the forward pass's host time to recomputed calls. They run within one backward node, but
    are called from Python again."""
    pairs = list(zip(calls, times, strict=True))
    forward = {call.operator: own for call, own in pairs if call.phase == "forward"}
    for call, own in pairs:
        if call.repeated and call.operator in forward:
            own[:] = map(sum, zip(own, forward[call.operator], strict=True))


def _shapes(op: Operator) -> str:
    inputs = op.inputs or list(op.outputs)
    if len(inputs) > 4 * _MOST_SHAPES:
        return f"{len(inputs)} tensors"
    return " ".join("×".join(map(str, each.shape)) or "1" for each in inputs[:_MOST_SHAPES])

"""Gives each call of a recording its time on the host and on the device."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from steplab.predict.kernels import HardwareCosts
from steplab.predict.operators import Collective, Operator
from steplab.predict.recorded_step import RecordedCall, RecordedMicroBatch, Recording
from steplab.predict.step.host import HostCosts
from steplab.predict.step.tape import CALL, PHASES, CostedCalls
from steplab.sim.events import Array
from steplab.sim.hardware.overheads import Overheads

_PLACE = np.dtype(
    [("segment", np.int64), ("peak", float), ("after", float), ("weights_only", bool)]
)
_MOST_SHAPES = 3


class OperatorPrice(NamedTuple):
    """A line of the price list."""

    name: str
    kind: str
    shapes: str
    dtype: str
    seconds: float
    source: str


class PricedCalls(NamedTuple):
    """A micro-batch or the update."""

    tape: CostedCalls
    places: Array
    """Each call's `segment`, `peak`, `after` and `weights_only`."""
    collectives: dict[int, Collective]
    """The workload's own, by the index of the call."""
    awaited: dict[int, int]
    """For those that run beside later calls, the first call that needs the result."""


class PricedRecording(NamedTuple):
    recording: Recording
    first: PricedCalls
    later: PricedCalls
    updates: tuple[PricedCalls, PricedCalls]
    """After one micro-batch, and after several."""

    def update(self, micro_batches: int) -> PricedCalls:
        return self.updates[micro_batches > 1]

    def micro_batch(self, index: int) -> PricedCalls:
        return self.later if index else self.first


class OperatorPrices:
    """`pace` is the factor on all times, for ranks that slow each other."""

    def __init__(self, costs: HardwareCosts, overheads: Overheads | None, pace: float) -> None:
        self.costs, self.pace = costs, pace
        self.gpu = costs.profile.device == "cuda"
        self.items: list[OperatorPrice] = []
        self._host = HostCosts(overheads, self.gpu)
        self._numbers: dict[Operator | tuple[str, float], int] = {}
        self._priced: dict[int, PricedRecording] = {}

    def of(self, recording: Recording) -> PricedRecording:
        # A recording has no hash. Its entry keeps it alive, so its id cannot come again.
        if id(recording) not in self._priced:
            numbers = [self._number(op) for op in recording.operators]
            updates = (RecordedMicroBatch(recording.update_after(count), []) for count in (1, 2))
            first, later, update, accumulated = (
                self._calls(part, recording.operators, numbers)
                for part in (recording.first, recording.later, *updates)
            )
            self._priced[id(recording)] = PricedRecording(
                recording, first, later, (update, accumulated)
            )
        return self._priced[id(recording)]

    def copies(self, name: str, moved: Iterable[float]) -> CostedCalls:
        """Plain kernels that steplab or torch add around a transfer, each moving so many bytes."""
        launch = self._host.of(name).t4
        rows = []
        for size in moved:
            if (name, size) not in self._numbers:
                part = self.costs.profile.parts.get("memory")
                source = part.source if part else "datasheet" if self.gpu else "fallback"
                seconds = self.costs.stream(size) * self.pace
                self._add(
                    (name, size), OperatorPrice(name, "copy", f"{size:,.0f} B", "", seconds, source)
                )
            number = self._numbers[name, size]
            seconds = self.items[number].seconds
            rows.append((number, PHASES.index("gradients"), seconds, 1, launch, 0.0, 0.0, False))
        return CostedCalls(np.array(rows, CALL))

    def _number(self, op: Operator) -> int:
        if op not in self._numbers:
            cost = self.costs.operator(op)
            seconds = cost.seconds * self.pace
            self._add(
                op,
                OperatorPrice(op.short_name, op.kind, _shapes(op), op.dtype, seconds, cost.source),
            )
        return self._numbers[op]

    def _add(self, key: Operator | tuple[str, float], item: OperatorPrice) -> None:
        self._numbers[key] = len(self.items)
        self.items.append(item)

    def _calls(
        self, part: RecordedMicroBatch, operators: list[Operator], numbers: list[int]
    ) -> PricedCalls:
        calls = part.calls
        table = np.zeros(len(calls), CALL)
        ops = [operators[call.operator] for call in calls]
        table["operator"] = [numbers[call.operator] for call in calls]
        table["phase"] = [PHASES.index(call.phase) for call in calls]
        table["seconds"] = [self.items[number].seconds for number in table["operator"].tolist()]
        table["launches"] = [op.launches for op in ops]
        table["waits"] = [op.waits for op in ops]
        host = np.array(self._host_times(calls, ops)).reshape(-1, 3)
        table["before"], table["during"], table["after"] = host.T * (1 if self.gpu else self.pace)
        places = [(call.segment, call.peak, call.after, call.weights_only) for call in calls]
        collectives = {i: op.sizes for i, op in enumerate(ops) if isinstance(op.sizes, Collective)}
        return PricedCalls(CostedCalls(table), np.array(places, _PLACE), collectives, part.awaited)

    def _host_times(
        self, calls: Sequence[RecordedCall], ops: Sequence[Operator]
    ) -> list[list[float]]:
        """T1 and T2 lead to a top-level operator's first launch, and T3 follows its last."""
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
        _add_replays(calls, times)
        return times


def _add_replays(calls: Sequence[RecordedCall], times: list[list[float]]) -> None:
    """A checkpoint's calls lie within one node of the backward pass, but come from Python again."""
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

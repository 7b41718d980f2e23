"""Recordings and hardware whose step can be worked out by hand. Times are in milliseconds."""

import msgspec

from steplab.core.setup import Setup
from steplab.predict.kernels import HardwareCosts, KernelCost
from steplab.predict.operators import Collective, Operator
from steplab.predict.recorded_step import (
    RecordedCall,
    RecordedMicroBatch,
    RecordedParameter,
    RecordedUnit,
    Recording,
    Segment,
    UnitSpan,
)
from steplab.predict.step import simulate_step
from steplab.sim.hardware.datasheet import Datasheet
from steplab.sim.hardware.overheads import KINDS, Overheads, TrimmedMean
from steplab.sim.hardware.overheads import OperatorOverheads as HostTimes
from steplab.sim.hardware.profile import VERSION, HardwareProfile

MB = 10**6


class Hardware(HardwareCosts):
    """An operator takes its `flops` in microseconds, and a transfer `per_mb` for each MB."""

    def __init__(self, device="cuda", per_mb=0.0, between_nodes=1, contention=0.0, **fields):
        sheet = Datasheet(memory_gib=1000, memory_gbps=100, fp32_tflops=1, multiprocessors=2)
        known = {"version": VERSION, "name": "toy", "device": device, "datasheet": sheet}
        super().__init__(HardwareProfile(**known, contention=contention, **fields))
        self.per_mb, self.between_nodes, self.asked = per_mb, between_nodes, []

    def operator(self, op):
        return KernelCost(
            op.flops * 1e-6, "fallback" if op.kind == "unknown" else "measured", "toy"
        )

    def collective(self, kind, size, ranks, nodes=1):
        self.asked.append((kind, size, ranks, nodes))
        return self.send(size, nodes > 1)

    def send(self, size, between_nodes=False):
        return size // MB * self.per_mb * 1e-3 * (self.between_nodes if between_nodes else 1)

    def stream(self, moved):
        return 0.0


def host(**us):
    times = HostTimes(**{kind: TrimmedMean(us.get(kind, 0), 1) for kind in KINDS})
    return Overheads(version=1, traces=1, operators={"op": times})


def step(recording, hardware=None, overheads=None, limit=None, **keys):
    return simulate_step(
        recording, Setup(**keys), hardware or Hardware(), overheads or host(), limit
    )


def kernel(ms, kind="matmul", **fields):
    return Operator(
        name="aten.toy.default", kind=kind, dtype="float32", flops=round(ms * 1000), **fields
    )


def all_to_all(mb, ranks):
    return kernel(0, "collective", sizes=Collective("all_to_all", mb * MB, ranks))


def weight(name, size, ready=0, dtype="float32", segments=(0,), **fields):
    """With Adam's state."""
    shape = (max(1, size // 4),)
    return RecordedParameter(
        name, shape, dtype, size, True, size, 2 * size, ready, ready, segments, **fields
    )


def straight(operators, awaited=None, **fields):
    """Only a forward pass, of these operators."""
    calls = [
        RecordedCall(index, "op", True, "forward", 0, 0, 0, 0) for index in range(len(operators))
    ]
    return _recording(operators, RecordedMicroBatch(calls, [], awaited or {}), **fields)


def layers(count, forward=100, backward=200, update=0, mb=100, kept=10, sent=0, tied=0):
    """Equal layers, each with `mb` of weights. Half of a backward pass is for the weights."""
    operators = [kernel(forward), kernel(backward / 2), kernel(update, "elementwise")]
    size, kept = mb * MB, kept * MB

    def micro_batch(accumulates):
        held = count * size * accumulates
        calls, spans = [], [UnitSpan(0, 0, count, False), UnitSpan(0, count, 3 * count, True)]
        for layer in range(count):
            held += kept
            spans.append(UnitSpan(layer + 1, len(calls), len(calls) + 1, False))
            calls.append(RecordedCall(0, "op", True, "forward", layer + 1, layer, held, held))
        for layer in reversed(range(count)):
            spans.append(UnitSpan(layer + 1, len(calls), len(calls) + 2, True))
            calls.append(RecordedCall(1, "op", True, "backward", layer + 1, layer, held, held))
            peak, held = held + size, held - kept + size * (not accumulates)
            calls.append(
                RecordedCall(1, "op", True, "backward", layer + 1, layer, peak, held, 0, True)
            )
        return RecordedMicroBatch(calls, spans)

    names = [f"layer{index}" for index in range(count)]
    parameters = [
        weight(name, size, 3 * count - 1 - 2 * index, segments=(index,))
        for index, name in enumerate(names)
    ]
    parameters += [weight("tied", tied * MB, 3 * count - 1, segments=(0, count - 1))] * bool(tied)
    return _recording(
        operators,
        micro_batch(False),
        later=micro_batch(True),
        update=[RecordedCall(2, "op", True, "optimizer", 0, -1, count * size, count * size)],
        modules=["", *names],
        parameters=parameters,
        resident_bytes=3 * count * size,
        units=[
            RecordedUnit("", ()),
            *(RecordedUnit(name, (index,)) for index, name in enumerate(names)),
        ],
        segments=[Segment(name, sent * MB, 1, kept, 0) for name in ["", *names[1:]]],
    )


def _recording(operators, first, **fields):
    plain = Recording(
        target="cuda",
        precision="fp32",
        batch=1,
        tokens=None,
        operators=operators,
        modules=[""],
        first=first,
        later=first,
        update=[],
        parameters=[],
        buffer_bytes=0,
        resident_bytes=0,
        units=[RecordedUnit("", ())],
        segments=[Segment("", 0, 0, 0, 0)],
        model_flops=0,
    )
    return msgspec.structs.replace(plain, **fields)

"""One rank's training step as a list of operators, recorded on tensors that use no memory.

Equal operators are stored once, in `Recording.operators`, and a `RecordedCall` refers to one by its
index. A step of n micro-batches is `first`, then n − 1 times `later`, then `update`.

The calls leave out the reduction of gradients over replicas (DDP, FSDP) and a pipeline's messages.
The simulator derives those from `parameters`, `units` and `segments`, so one recording serves every
`dp`, `shard`, `pp` and `accum`.
"""

import math
from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec.structs import replace

from steplab.predict.operators import Operator

Phase = Literal["data", "forward", "backward", "optimizer"]


class RecordedCall(msgspec.Struct, frozen=True, array_like=True):
    """One run of an operator."""

    operator: int
    """An index into `Recording.operators`."""
    top: str
    """The top-level operator that it runs under, as the profiler names it: `aten::linear`,
    `AddmmBackward0`, `torch::autograd::AccumulateGrad`."""
    opens: bool
    """Whether a new top-level operator begins with this call."""
    phase: Phase
    """A forward pass that `recompute` repeats is in phase backward."""
    module: int
    """An index into `Recording.modules`. Backward calls have their forward call's module."""
    segment: int
    """An index into `Recording.segments`; -1 in the update."""
    peak: int
    """The bytes of live tensors during the call, on top of `Recording.resident_bytes`. It includes
    the gradients and the batch."""
    after: int
    """The same after the call, once the tensors that only it still needed are freed."""
    allocated: int = 0
    """Bytes of the new tensors that it returns."""
    weights_only: bool = False
    """A backward call that only weight gradients need, so zero-bubble can defer it."""
    repeated: bool = False
    """A forward call that a checkpoint runs again."""


class RecordedParameter(msgspec.Struct, frozen=True):
    name: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    trained: bool
    gradient_bytes: int
    """After one micro-batch: 0 without a gradient, and the rows touched for a sparse one."""
    state_bytes: int
    """The optimizer's state, and the fp32 master weight if there is one."""
    ready: int
    """The index in `first.calls` of the call that completes its gradient; -1 if none does."""
    ready_later: int
    """The same in `later.calls`."""
    segments: tuple[int, ...]
    """The segments that use it."""
    tied: bool = False
    """Whether the model has it under several names."""
    sparse: bool = False
    local: bool = False
    """Only this rank holds it (`Workload.parallelize`), so DDP leaves it alone."""
    packed: int = 0
    """The number of weights in it, if it is quantized."""

    @property
    def count(self) -> int:
        return self.packed or math.prod(self.shape)


class RecordedUnit(msgspec.Struct, frozen=True):
    """Parameters that FSDP gathers and scatters together. Unit 0 is the root. It has those outside
    all blocks, and stays gathered from the start of the forward pass to the end of the backward."""

    name: str
    parameters: tuple[int, ...]
    """Indices into `Recording.parameters`."""


class UnitSpan(msgspec.Struct, frozen=True, array_like=True):
    """The calls in `range(start, stop)` need a unit's parameters gathered."""

    unit: int
    start: int
    stop: int
    backward: bool


class RecordedMicroBatch(msgspec.Struct, frozen=True):
    calls: list[RecordedCall]
    """Phases data, forward and backward, in this order."""
    spans: list[UnitSpan]
    """In the order of their starts."""
    awaited: dict[int, int] = {}
    """For the call of each asynchronous collective, the first call that needs its result."""


class Segment(msgspec.Struct, frozen=True):
    """The forward calls between two neighbouring possible cuts, and their backward calls."""

    name: str
    """The module that it starts with, as `--cuts` takes it. Empty for the first."""
    sent_bytes: int
    """What crosses a cut after this segment in the forward pass, without the batch itself."""
    sent_tensors: int
    activation_bytes: int
    """The bytes that its forward calls allocate and that live until the backward pass."""
    working_bytes: int
    """The peak of its temporary memory."""
    aliases: tuple[str, ...] = ()
    """The modules inside `name` that start at the same place."""


class Recording(msgspec.Struct, frozen=True, kw_only=True):
    target: str
    """cpu or cuda."""
    precision: str
    batch: int
    """Samples in a micro-batch."""
    tokens: int | None
    """In a micro-batch, where the workload counts them."""
    operators: list[Operator]
    modules: list[str]
    """Names as in `named_modules`. The first is empty: the model itself, or the loss."""
    first: RecordedMicroBatch
    """The first micro-batch of a step, which creates the gradients."""
    later: RecordedMicroBatch
    """Any later micro-batch, which adds to the gradients."""
    update: list[RecordedCall]
    """Unscaling, clipping and the optimizer, in a step after the first."""
    accumulated_update: list[RecordedCall] | None = None
    """The update after several micro-batches, where it differs: a `(sum, count)` loss scales the
    gradients once more."""
    parameters: list[RecordedParameter]
    """In the order of `model.parameters()`."""
    buffer_bytes: int
    resident_bytes: int
    """The memory that lasts between steps: weights, buffers, master weights and optimizer state."""
    units: list[RecordedUnit]
    segments: list[Segment]
    model_flops: int
    """The FLOPs of one micro-batch, counted as in `bench`: useful work only."""
    rank: int = 0
    ranks: int = 1
    """Over 1 only for a workload that shards itself, whose collectives are among the calls."""
    shards_itself: bool = False
    """Whether the workload has `parallelize`, so that another `dp` needs other recordings."""
    notes: list[str] = []
    """Sentences for the user about what the recorder had to guess."""

    def step(self, micro_batches: int = 1) -> Iterator[RecordedCall]:
        """The calls of a step on one device."""
        yield from self.first.calls
        for _ in range(micro_batches - 1):
            yield from self.later.calls
        yield from self.update_after(micro_batches)

    def update_after(self, micro_batches: int) -> list[RecordedCall]:
        return (self.accumulated_update if micro_batches > 1 else None) or self.update

    def peak_bytes(self, micro_batches: int = 1) -> int:
        """The most that tensors hold at once in such a step."""
        calls = self.step(min(micro_batches, 2))
        return self.resident_bytes + max((call.peak for call in calls), default=0)

    def without_unused_operators(self) -> "Recording":
        kept: dict[int, int] = {}

        def renumbered(calls: list[RecordedCall]) -> list[RecordedCall]:
            return [replace(c, operator=kept.setdefault(c.operator, len(kept))) for c in calls]

        return replace(
            self,
            first=replace(self.first, calls=renumbered(self.first.calls)),
            later=replace(self.later, calls=renumbered(self.later.calls)),
            update=renumbered(self.update),
            accumulated_update=self.accumulated_update and renumbered(self.accumulated_update),
            operators=[self.operators[index] for index in kept],
        )

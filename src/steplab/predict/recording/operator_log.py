"""A dispatch mode that logs each operator of a step, and gets its result from `FakeExecution`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from steplab.predict.operators import Operator
from steplab.predict.recorded_step import Phase
from steplab.predict.recording import guesses, torch_private
from steplab.predict.recording.describe import describe
from steplab.predict.recording.fake_execution import (
    MOST_FLOATS,
    FakeExecution,
    is_view,
    written_tensors,
)
from steplab.predict.recording.functions import TopLevelCalls
from steplab.predict.recording.memory import KnownValues, MemoryTracker, StorageRecord, dense_parts
from steplab.predict.recording.source_lines import current_line
from steplab.predict.recording.trees import leaves, signature
from steplab.train.flops import FlopTally
from steplab.train.torch_private import OperatorMode

aten: Any = torch.ops.aten
ACCUMULATE = "torch::autograd::AccumulateGrad"
_FEW_FLOATS = 2**10
_ON_TYPES = {aten.promote_types.default, aten.can_cast.default}
_SIZED_BY_VALUES = {aten.nonzero.default, aten.index.Tensor, aten.masked_select.default}
_FACTORIES = {
    *("tensor", "as_tensor", "zeros", "ones", "full", "empty", "arange", "linspace", "eye"),
    *("rand", "randn", "randint", "randperm"),
}
_NOTHING = Operator(name="aten.alias.default", kind="view", dtype="float32", launches=0)


@dataclass(slots=True)
class OperatorLogEntry:
    """A call, with what is needed to find its place in the model."""

    operator: int
    top: str
    opens: bool
    phase: Phase
    module: int
    node: int
    """The sequence number of autograd's next node (forward) or running node (backward), or -1."""
    reads: list[StorageRecord]
    writes: list[StorageRecord]
    allocated: int
    peak: int
    after: int = 0
    repeated: bool = False
    """A checkpoint is running it again."""
    sums: bool = False
    """Autograd itself is adding two gradients of one tensor."""
    overlaps: bool = False
    """It starts a collective, and does not wait for it."""
    freed_first: bool = False
    """Its first argument was freed before the next call."""


class OperatorLog(OperatorMode):
    def __init__(self, target: str, tf32: bool) -> None:
        super().__init__()
        self.on_gpu, self._tf32 = target == "cuda", tf32
        self.memory = MemoryTracker(target)
        self._execution = FakeExecution(self.memory, self.on_gpu, self._note)
        self._functions = TopLevelCalls(self.on_gpu, self._move, self._read)
        self._moving_to_host: bool | None = None
        self.phase: Phase | None = None
        """While it is None, operators run but are not logged."""
        self.module = 0
        self.reset()

    def reset(self) -> None:
        self.operators: list[Operator] = [_NOTHING]
        self.entries: list[OperatorLogEntry] = []
        self.notes: dict[str, str | None] = {}
        """The note for each kind of guess, with the source line that first needed it."""
        self.tally = self.new_tally()
        self._indices: dict[Any, int] = {}
        self._top: Any = None
        self._top_name = ""
        self._finished_node = None

    def new_tally(self) -> FlopTally:
        return FlopTally(known=lambda tensor: bool(self.memory.record_of(tensor).values))

    @contextmanager
    def running(self) -> Iterator[None]:
        with self._functions, self:
            yield

    def begin(self, phase: Phase | None) -> None:
        self._close_last_entry()
        self.phase, self._top, self._finished_node = phase, None, None

    def _close_last_entry(self) -> None:
        """Counts the memory that was freed since the last call as freed by that call."""
        if self.entries and self.phase:
            last = self.entries[-1]
            last.after = self.memory.live
            last.freed_first = last.sums and last.reads[0].freed

    def finish_node(self, *_: Any) -> None:
        """A hook for autograd's nodes. One that runs no operator still takes the host's time."""
        self._finished_node = node = torch_private.running_node()
        if self._top is not node:
            self._close_last_entry()
            self._append(0, "", [], [], 0)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch_private.without_function_modes():
            tensors = leaves((args, *kwargs.values()))
            if _is_meta(tensors, kwargs) or func.namespace == "profiler" or func in _ON_TYPES:
                return func(*args, **kwargs)
            if func is aten.detach.default and not self._is_asked_to_detach():
                # Autograd detaches a tensor to save it only under a mode, so that is not logged.
                return func(*args)
            return self._run(func, args, kwargs, tensors)

    def _is_asked_to_detach(self) -> bool:
        if self.phase == "backward":
            node = torch_private.running_node()
            return node is not None and node.name() == ACCUMULATE
        return self._functions.top is not None and self._functions.top.function == "detach"

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        self._close_last_entry()
        memory, name = self.memory, torch_private.short_name(func)
        before = memory.live
        if func is aten.lift_fresh.default:
            return self._from_python(args[0])
        storages = [memory.record_of(tensor) for tensor in tensors if not tensor.is_meta]
        host = self._is_for_host(storages)
        key = (func, signature(args), signature(kwargs) if kwargs else None)
        # No branch depends on gradients or optimizer state, so only tiny ones are computed.
        values_unused = self.phase == "optimizer" or (
            self.phase == "backward" and not torch.is_grad_enabled()
        )
        self._execution.most_floats = _FEW_FLOATS if values_unused else MOST_FLOATS
        self._execution.in_model_code = self.phase is not None and not values_unused
        result, values = self._execution.run(func, args, kwargs, key, storages)
        writes = []
        if not is_view(func):
            made = (*leaves(result), *written_tensors(func, args, kwargs))
            parts = (part for tensor in made for part in dense_parts(tensor))
            writes = [memory.track(part, values, host, name) for part in parts]
        if self.phase:
            index = self._index(key, func, args, kwargs, result, host)
            self._append(index, name, storages, writes, max(0, memory.live - before))
            if self.phase != "optimizer":
                self.tally.see(func, args, kwargs, result, self.entries[-1].repeated)
            if func.namespace == "c10d" and storages:
                named = torch_private.by_name(func, args, kwargs)
                self.entries[-1].overlaps = bool(named.get("async_op"))
        return result

    def _from_python(self, tensor: Tensor) -> Tensor:
        """`torch.tensor` makes its result on the host, and then copies it to the device."""
        top = self._functions.top
        on_host = self.on_gpu and self.phase is not None
        storage = self.memory.track(tensor, KnownValues.KNOWN, on_host)
        if self.phase:
            func = aten.lift_fresh.default
            index = self._index((func, signature(tensor)), func, (tensor,), {}, tensor, on_host)
            self._append(index, "lift_fresh", [], [storage], storage.bytes)
        if not (on_host and top and top.names_device):
            return tensor
        self._moving_to_host = False
        try:
            return self._run(torch_private.TO_COPY.default, (tensor,), {}, [tensor])
        finally:
            self._moving_to_host = None

    def _is_for_host(self, storages: list[StorageRecord]) -> bool:
        """Whether the result would be in host memory, as that of a factory without `device=` is."""
        if not self.on_gpu or self.phase is None:
            return False
        if self._moving_to_host is not None:
            return self._moving_to_host
        top = self._functions.top
        if top is not None and top.names_device and not top.function.startswith("new_"):
            return False
        if storages:
            return all(storage.host for storage in storages)
        return top is not None and top.function in _FACTORIES

    def _index(self, key: Any, func: Any, args: Any, kwargs: Any, result: Any, host: bool) -> int:
        moves = self._moving_to_host is not None
        key = (key, host, moves, signature(result) if func in _SIZED_BY_VALUES else None)
        if (index := self._indices.get(key)) is None:
            operator = describe(func, args, kwargs, result, self._tf32)
            if moves:
                operator = replace(operator, waits=True)
            elif host:
                free = {"flops": 0, "read": 0, "written": 0, "launches": 0, "waits": False}
                operator = replace(operator, kind="view", sizes=None, **free)
            index = self._indices[key] = len(self.operators)
            self.operators.append(operator)
        return index

    def _append(
        self,
        operator: int,
        name: str,
        reads: list[StorageRecord],
        writes: list[StorageRecord],
        allocated: int,
    ) -> None:
        assert self.phase
        node = torch_private.running_node() if self.phase == "backward" else None
        top = node if node is not None else self._functions.top
        opens = top is None or top is not self._top
        if opens:
            self._top = top
            if node is not None:
                self._top_name = node.name()
            else:
                self._top_name = top.name(name) if top else f"aten::{name}"
        entry = OperatorLogEntry(
            operator=operator,
            top=self._top_name,
            opens=opens,
            phase=self.phase,
            module=self.module,
            node=torch_private.next_node_number() if self.phase == "forward" else -1,
            reads=reads,
            writes=writes,
            allocated=allocated,
            peak=self.memory.live,
        )
        if node is not None:
            entry.node = -1 if self._top_name == ACCUMULATE else torch_private.node_number(node)
            entry.repeated = torch.is_grad_enabled()
            entry.sums = node is self._finished_node and name == "add"
        self.entries.append(entry)

    def _move(self, tensor: Tensor, to_host: bool) -> Tensor:
        """A copy between the host and a GPU, for which the host waits."""
        if not self.on_gpu or self.phase is None or tensor.is_meta:
            return tensor
        if self.memory.record_of(tensor).host == to_host:
            return tensor
        self._moving_to_host = to_host
        try:
            return tensor.to(tensor.dtype, copy=True)
        finally:
            self._moving_to_host = None

    def _read(self, tensor: Tensor) -> None:
        if self.phase and not tensor.is_meta:
            values = self.memory.record_of(tensor).values
            if values is not KnownValues.KNOWN:
                self._note(guesses.NOTES[values])
            self._move(tensor, to_host=True)

    def _note(self, guess: str) -> None:
        if self.phase in ("forward", "backward") and guess not in self.notes:
            self.notes[guess] = current_line()


def _is_meta(tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
    """Whether the result is on the meta device, where a builder may make its model."""
    if (device := kwargs.get("device")) is not None:
        return device.type == "meta"
    return bool(tensors) and tensors[0].is_meta

"""A dispatch mode that logs each operator of a step, and gets its result from `FakeExecution`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from steplab.predict.operators import NO_WORK, Operator
from steplab.predict.recorded_step import ACCUMULATE, Phase
from steplab.predict.recording import guesses, torch_private
from steplab.predict.recording.call_log import CallLog
from steplab.predict.recording.describe import describe
from steplab.predict.recording.event_log import EventLog
from steplab.predict.recording.fake_execution import (
    MOST_FLOATS,
    FakeExecution,
    is_view,
    written_tensors,
)
from steplab.predict.recording.functions import TopLevelCalls
from steplab.predict.recording.memory import (
    KnownValues,
    MemoryTracker,
    StorageRecord,
    dense_parts,
    numbers_of,
)
from steplab.predict.recording.places import StepPlaces
from steplab.predict.recording.process_group import FakeRank
from steplab.predict.recording.source_lines import current_line
from steplab.predict.recording.trees import leaves, signature
from steplab.train.flops import FlopTally
from steplab.train.parallel.positions.split_tensor import local_of

aten: Any = torch.ops.aten
_LIFT, _DETACH = aten.lift_fresh.default, aten.detach.default
_FEW_FLOATS = 2**10
_ON_TYPES = {aten.promote_types.default, aten.can_cast.default}
_SIZED_BY_VALUES = {aten.nonzero.default, aten.index.Tensor, aten.masked_select.default}
_MAY_COPY = {"contiguous", "to", "reshape", "flatten"}
"""Views by their schema. They arrive undecomposed from a tensor subclass, as from float8's."""
_FACTORIES = {
    *("tensor", "as_tensor", "zeros", "ones", "full", "empty", "arange", "linspace", "eye"),
    *("rand", "randn", "randint", "randperm"),
}
_COMPOSED = {"fsdp", "_c10d_functional", "_dtensor"}
"""The namespaces whose operators only call others, which are logged instead."""


class OperatorLog(torch_private.UncompiledMode):
    calls_type = TopLevelCalls
    fakes_values = True
    """Tells this mode from those that only watch. `torchbench:` workloads look for it."""

    def __init__(self, target: str, rank: int, ranks: int) -> None:
        super().__init__()
        self.on_gpu = target == "cuda"
        self.log = EventLog()
        self.memory = MemoryTracker(self.log)
        self.places = StepPlaces(self._note_layer)
        self.rank = FakeRank(self.log, self.memory, self.on_gpu, rank, ranks)
        self.operators: list[Operator] = [NO_WORK]
        """The first is that of an autograd node that runs none."""
        self.notes: dict[str, str | None] = {}
        """The note for each kind of guess, with the source line that first needed it."""
        self.tally: FlopTally | None = None
        self.phases: list[Any] = []
        """The phases that the step is in, the innermost last. While it is empty, operators run but
        are not logged."""
        self.computes = False
        """While it is set, operators really run."""
        self._execution = FakeExecution(self.memory, self.on_gpu, self._note)
        self._functions = self.calls_type(self.on_gpu, self._move, self._read)
        self._moving: tuple[bool, bool] | None = None
        """During a copy between host and GPU: whether it goes to the host, and whether it blocks.
        """
        self._indices: dict[Any, int] = {}
        self.calls = CallLog(self.log, self.places, self._functions, lambda: self.phases[-1])

    @property
    def phase(self) -> Phase | None:
        return self.phases[-1] if self.phases else None

    @property
    def has_host(self) -> bool:
        """Whether host memory is told from the device's. The Trainer places its model itself."""
        return self.on_gpu and bool(self.phases)

    @contextmanager
    def running(self) -> Iterator[None]:
        with (
            torch.compiler.set_stance("force_eager"),
            self.memory.following_resizes(),
            torch_private.around_backward(self._backward),
            self._functions,
            self,
        ):
            yield

    def new_tally(self) -> FlopTally:
        return FlopTally(known=lambda tensor: bool(self.memory.record_of(tensor).values))

    def _note_layer(self, module: nn.Module) -> None:
        if self.tally:
            self.tally.attention.layer = module

    def _backward(self, run: Callable[[], Any], roots: Any, create_graph: bool) -> Any:
        if not self.phases:
            return run()
        self.phases.append("backward")
        try:
            with self.calls.backward(roots, create_graph):
                return run()
        finally:
            self.phases.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (profiler := sys.getprofile()) is None:
            return self._dispatch(func, types, args, kwargs or {})
        # A pipeline watches each Python call of the model. It must not take these for the model's.
        tracer = sys.gettrace()
        sys.setprofile(None)
        sys.settrace(None)
        try:
            return self._dispatch(func, types, args, kwargs or {})
        finally:
            sys.settrace(tracer)
            sys.setprofile(profiler)

    def _dispatch(self, func: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.computes or torch_private.in_fake_mode():
            return func(*args, **kwargs)
        if types and any(map(torch_private.dispatches_itself, types)):
            if (local := torch_private.on_shards(func, args)) is None:
                return NotImplemented  # a subclass, such as DTensor, comes back with plain tensors
            args = local
        with torch_private.without_function_modes():
            tensors, space = leaves((args, *kwargs.values())), func.namespace
            if (
                _is_meta(tensors, kwargs)
                or space == "profiler"
                or (not tensors and func in _ON_TYPES)
            ):
                return func(*args, **kwargs)
            if func is _DETACH and not self._is_asked_to_detach():
                # Autograd detaches a tensor to save it only under a mode, so that is not logged.
                return func(*args)
            if space == "c10d":
                return self.rank.run(func, args, kwargs, self.phase)
            if space in _COMPOSED:
                return self._run_parts(func, args, kwargs, tensors)
            if space == "aten" and torch_private.short_name(func) in _MAY_COPY:
                with self:
                    return torch_private.composite(func, *args, **kwargs)
            return self._run(func, args, kwargs, tensors)

    def _run_parts(self, func: Any, args: Any, kwargs: Any, tensors: list[Tensor]) -> Any:
        if torch_private.short_name(func) == "wait_tensor":
            self.log.await_transfers(numbers_of(map(self.memory.record_of, tensors)))
        with self:
            return torch_private.kernel_on_cpu(func, args, kwargs)

    def _is_asked_to_detach(self) -> bool:
        if (top := self._functions.top) is not None:
            return top.function == "detach"
        node = torch_private.running_node()
        return node is not None and node.name() == ACCUMULATE

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any], tensors: list[Tensor]) -> Any:
        if func is _LIFT:
            return self._from_python(args[0])
        memory, phase = self.memory, self.phase
        if (view := is_view(func)) and not phase:
            return func(*args, **kwargs)
        name = torch_private.short_name(func)
        storages = [memory.record_of(tensor) for tensor in tensors if not tensor.is_meta]
        host = self._is_for_host(storages)
        place = self.calls.place(torch_private.running_node() if phase == "backward" else None)
        key = (func, signature(args), signature(kwargs) if kwargs else None)
        if view:
            result, writes = func(*args, **kwargs), []
        else:
            result, values = self._execute(func, args, kwargs, key, storages)
            made = (*leaves(result), *written_tensors(func, args, kwargs))
            parts = (part for tensor in made for part in dense_parts(tensor))
            writes = [memory.track(part, values, host, name) for part in parts]
        if phase:
            index, reads = self._index(key, func, args, kwargs, result, host), numbers_of(storages)
            if self.log.in_flight and self.operators[index].kind != "view":
                self.log.await_transfers(reads)
            written = tuple(dict.fromkeys(numbers_of(writes)))
            self.calls.append(index, name, reads, written, place)
            if self.tally and phase in ("forward", "backward"):
                self.tally.see(func, args, kwargs, result, place.repeated)
        return result

    def _execute(self, *call: Any) -> tuple[Any, KnownValues]:
        # No branch depends on gradients or optimizer state, so only tiny ones are computed.
        phase = self.phase
        values_unused = phase in ("optimizer", "gradients") or (
            phase == "backward" and not torch.is_grad_enabled()
        )
        self._execution.most_floats = _FEW_FLOATS if values_unused else MOST_FLOATS
        self._execution.in_model_code = phase is not None and not values_unused
        return self._execution.run(*call)

    def _from_python(self, tensor: Tensor) -> Tensor:
        """`torch.tensor` makes its result on the host, and then copies it to the device."""
        top, place = self._functions.top, self.calls.place(None)
        on_host = self.has_host
        storage = self.memory.track(tensor, KnownValues.KNOWN, on_host)
        if self.phase:
            func = _LIFT
            index = self._index((func, signature(tensor)), func, (tensor,), {}, tensor, on_host)
            self.calls.append(index, "lift_fresh", (), numbers_of([storage]), place)
        if not (on_host and top and top.names_device):
            return tensor
        self._moving = (False, True)
        try:
            return self._run(torch_private.TO_COPY.default, (tensor,), {}, [tensor])
        finally:
            self._moving = None

    def _is_for_host(self, storages: list[StorageRecord]) -> bool:
        """Whether the result would be in host memory, as that of a factory without `device=` is."""
        if not self.has_host:
            return False
        if self._moving is not None:
            return self._moving[0]
        top = self._functions.top
        if top is not None and top.names_device and not top.function.startswith("new_"):
            return False
        if storages:
            return all(storage.host for storage in storages)
        return top is not None and top.function in _FACTORIES

    def _index(self, key: Any, func: Any, args: Any, kwargs: Any, result: Any, host: bool) -> int:
        key = (key, host, self._moving, signature(result) if func in _SIZED_BY_VALUES else None)
        if (index := self._indices.get(key)) is None:
            operator = describe(func, args, kwargs, result, self.on_gpu and _allows_tf32(func))
            if self._moving:
                operator = replace(operator, waits=self._moving[1])
            elif host:
                free = {"flops": 0, "read": 0, "written": 0, "launches": 0, "waits": False}
                operator = replace(operator, kind="view", sizes=None, **free)
            index = self._indices[key] = len(self.operators)
            self.operators.append(operator)
        return index

    def _move(self, tensor: Tensor, to_host: bool, blocks: bool) -> Tensor:
        """A copy between the host and a GPU."""
        if not self.has_host:
            return tensor
        with torch_private.without_function_modes():
            if tensor.is_meta or self._record_of(tensor).host == to_host:
                return tensor
        self._moving = (to_host, blocks)
        try:
            return tensor.to(tensor.dtype, copy=True)
        finally:
            self._moving = None

    def _read(self, tensor: Tensor) -> None:
        if self.phases and not tensor.is_meta:
            with torch_private.without_function_modes():
                values = self._record_of(tensor).values
            if values is not KnownValues.KNOWN:
                self._note(guesses.NOTES[values])
            self._move(tensor, True, True)

    def _record_of(self, tensor: Tensor) -> StorageRecord:
        return self.memory.record_of(dense_parts(local_of(tensor))[0])

    def _note(self, guess: str) -> None:
        if self.phase in ("forward", "backward") and guess not in self.notes:
            self.notes[guess] = current_line()


def _allows_tf32(operator: Any) -> bool:
    backends: Any = torch.backends
    name = torch_private.short_name(operator)
    cudnn = backends.cudnn.rnn if "rnn" in name else backends.cudnn.conv if "conv" in name else None
    return (cudnn or backends.cuda.matmul).fp32_precision == "tf32"


def _is_meta(tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
    """Whether the result is on the meta device, where a builder may make its model."""
    if (device := kwargs.get("device")) is not None:
        return device.type == "meta"
    return bool(tensors) and tensors[0].is_meta

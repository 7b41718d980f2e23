"""Gives operators' results without running them, except those that are small and depend only on
the batch and on constants: models read such values to decide what to do."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor

from steplab.predict.recording import guesses, torch_private
from steplab.predict.recording.memory import (
    KnownValues,
    MemoryTracker,
    StorageRecord,
    TensorMetadata,
    dense_parts,
)
from steplab.predict.recording.shapes import InferredResult, ReturnedArgument, infer, on_meta
from steplab.predict.recording.sparse import sparse_result
from steplab.predict.recording.trees import leaves, mapped, signature

MOST_FLOATS = 2**20
_MOST_INTEGERS = 2**23
_MOST_STAND_INS = 2**26
_FEW = 2**10
_NO_KERNEL = {
    *("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "set_", "lift_fresh", "_nnz"),
    *("_sparse_coo_tensor_with_dims_and_tensors", "_coalesced_", "is_coalesced", "is_same_size"),
    *("sparse_dim", "dense_dim", "is_pinned", "_has_same_storage_numel", "is_set_to"),
}
_BY_VALUES = {"nms", "_pack_padded_sequence", "_to_sparse", "_to_sparse_csr", "_ctc_loss"}
"""Besides those that torch tags, their results' sizes depend on values."""


@cache
def is_view(operator: Any) -> bool:
    """Whether it touches only metadata."""
    name = torch_private.short_name(operator)
    in_place = torch.Tag.inplace_view in operator.tags and not name.startswith("resize")
    return operator.is_view or in_place or name in _NO_KERNEL


@cache
def ignores_values(operator: Any) -> bool:
    """Whether it takes only the shape or the type of its tensor."""
    name = torch_private.short_name(operator)
    return name.startswith("new_") or name.endswith("_like")


def reads_values(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether the host needs values to go on."""
    if operator is torch.ops.aten.index.Tensor:
        return any(map(_is_mask, args[1]))
    return _may_read_values(operator) and kwargs.get("output_size") is None


@cache
def _may_read_values(operator: Any) -> bool:
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    return bool(tags & set(operator.tags)) or torch_private.short_name(operator) in _BY_VALUES


def _is_mask(index: Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def written_tensors(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    places = torch_private.written_arguments(operator)
    return leaves([args[at] if at < len(args) else kwargs.get(name) for at, name in places])


class DryRun:
    def __init__(self, memory: MemoryTracker, on_gpu: bool, note: Callable[[str], None]) -> None:
        self._memory, self._on_gpu, self._note = memory, on_gpu, note
        self._outcomes: dict[Any, InferredResult] = {}
        self.checks = False
        """Whether the model's own code is running. Its operators are all checked."""
        self.most_floats = MOST_FLOATS

    def run(
        self,
        operator: Any,
        args: Any,
        kwargs: dict[str, Any],
        key: Any,
        blocks: list[StorageRecord],
    ) -> tuple[Any, KnownValues]:
        """The result, and what is known of it. `blocks` are those of the arguments' tensors."""
        name = torch_private.short_name(operator)
        least = min((block.values for block in blocks), default=KnownValues.KNOWN)
        if is_view(operator):
            return operator(*args, **kwargs), least
        if operator.namespace == "c10d":
            return self._collective(operator, args), KnownValues.UNKNOWN
        if reads_values(operator, args, kwargs):
            return self._read(operator, args, kwargs, least)
        if ignores_values(operator):
            least = KnownValues.KNOWN
        if self.checks and torch.Tag.nondeterministic_seeded in operator.tags:
            least = min(least, KnownValues.DRAWN)
        with self._unless_for_gpus(operator, args, kwargs):
            if (sparse := self._sparse(operator, args, kwargs, least)) is not None:
                return sparse, least
        try:
            outcome = self._outcome(operator, args, kwargs, key)
        except RuntimeError as error:  # without a meta kernel, a custom operator raises a plain one
            if operator.namespace == "aten" and not isinstance(error, NotImplementedError):
                raise
            return self._on_stand_ins(operator, args, kwargs), least
        written = written_tensors(operator, args, kwargs)
        if least and self._is_small(name, outcome, written):
            for block in self._memory.blocks(written):
                block.values = min(block.values, least)
            with self._unless_for_gpus(operator, args, kwargs):
                return operator(*args, **kwargs), least
        for tensor in written:
            self._memory.block(tensor).values = KnownValues.UNKNOWN
        result = self._hollow(outcome, leaves((args, *kwargs.values())))
        if name in guesses.CHOICES and not written and self.checks:
            return self._chosen(operator, args, kwargs, result), KnownValues.GUESSED
        return result, KnownValues.UNKNOWN

    @contextmanager
    def _unless_for_gpus(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Iterator[None]:
        """Gives up computing what a CPU has no kernel for, or none in that number format."""
        try:
            yield
        except RuntimeError as error:
            widens = torch_private.by_name(operator, args, kwargs).get("half_to_float")
            if not (self._on_gpu and (widens or isinstance(error, NotImplementedError))):
                raise

    def _outcome(
        self, operator: Any, args: Any, kwargs: dict[str, Any], key: Any
    ) -> InferredResult:
        name = torch_private.short_name(operator)
        if name.endswith("_") and torch_private.written_arguments(operator):
            if not torch_private.return_types(operator):
                return InferredResult(None)
            if not (self.checks or name.startswith("resize")):
                return InferredResult(ReturnedArgument(0))
        if (outcome := self._outcomes.get(key)) is None:
            if name.startswith("_foreach_"):
                outcome = self._for_each(name, args, kwargs)
            else:
                outcome = infer(operator, args, kwargs, self._on_gpu)
            self._outcomes[key] = outcome
        return outcome

    def _for_each(self, name: str, args: Any, kwargs: dict[str, Any]) -> InferredResult:
        """The meta kernels take a millisecond for each tensor."""
        reduces = name in ("_foreach_norm", "_foreach_max")
        dtype = kwargs.get("dtype") or next((a for a in args if isinstance(a, torch.dtype)), None)
        results = (
            torch.empty((), dtype=dtype or t.dtype, device="meta") if reduces else on_meta(t)
            for t in args[0]
        )
        return InferredResult(list(map(TensorMetadata.of, results)))

    def _is_small(self, name: str, outcome: InferredResult, written: list[Tensor]) -> bool:
        sizes = [
            (math.prod(new.shape), new.dtype) for new in leaves(outcome.result, TensorMetadata)
        ]
        sizes += [(tensor.numel(), tensor.dtype) for tensor in written]
        # An empty tensor is about to be a weight, or to be filled with what is unknown.
        floats = _FEW if "empty" in name else self.most_floats
        return all(n <= (floats if kind.is_floating_point else _MOST_INTEGERS) for n, kind in sizes)

    def _hollow(self, outcome: InferredResult, tensors: list[Tensor]) -> Any:
        for position, layout in outcome.resized:
            storage = self._memory.storage(layout.bytes)
            tensors[position].set_(storage, layout.offset, layout.shape, layout.strides)

        def made(new: TensorMetadata | ReturnedArgument) -> Tensor:
            return (
                tensors[new.position]
                if isinstance(new, ReturnedArgument)
                else self._memory.hollow(new)
            )

        return mapped(made, outcome.result, (TensorMetadata, ReturnedArgument))

    def _sparse(self, operator: Any, args: Any, kwargs: Any, least: KnownValues) -> Any:
        if least:  # such as a graph's matrix of neighbours
            tensors = leaves(args)
            sparse = kwargs.get("layout") not in (None, torch.strided)
            sparse = sparse or any(tensor.layout is not torch.strided for tensor in tensors)
            return operator(*args, **kwargs) if sparse else None
        return sparse_result(self._memory, operator, args, kwargs)

    def _chosen(self, operator: Any, args: Any, kwargs: dict[str, Any], result: Any) -> Any:
        source = args[0]
        if all(t.is_floating_point() for t in leaves(result)) or source.numel() > _MOST_INTEGERS:
            return result
        if not source.is_floating_point() or len(leaves(args)) > 1:
            return result
        return operator(guesses.scores(source), *args[1:], **kwargs)

    def _read(
        self, operator: Any, args: Any, kwargs: Any, least: KnownValues
    ) -> tuple[Any, KnownValues]:
        name = torch_private.short_name(operator)
        if name == "index":
            return self._masked(args[0], args[1], least)
        if least:
            if least is not KnownValues.KNOWN:
                self._note(guesses.NOTES[least])
            return operator(*args, **kwargs), least
        if name in ("equal", "allclose"):
            return args[0].shape == args[1].shape, least
        if name == "_local_scalar_dense":
            self._note(guesses.READ)
            block = self._memory.block(args[0])
            return guesses.scalar(args[0], block) if block.hollow else operator(*args), least
        self._note(guesses.SIZED)
        if name == "nonzero" and args[0].numel() > _MOST_INTEGERS:
            return self._hollow_of([args[0].numel(), args[0].ndim], torch.int64), least
        selects = name in ("nonzero", "repeat_interleave")
        return self._on_stand_ins(operator, args, kwargs, selects), KnownValues.GUESSED

    def _masked(self, source: Tensor, indices: Any, least: KnownValues) -> tuple[Any, KnownValues]:
        """Only the masks' values decide the result's size."""
        if least:
            return torch.ops.aten.index.Tensor(source, indices), least
        plain: list[Tensor | None] = []
        for index in indices:
            if not _is_mask(index):
                plain.append(index)
                continue
            values = self._memory.block(index).values
            if values is not KnownValues.KNOWN:
                self._note(guesses.NOTES[values] if values else guesses.SIZED)
            count = int(index.count_nonzero()) if values else index.numel()
            plain += [torch.empty(count, dtype=torch.int64, device="meta")] * index.ndim
        operator, args = torch.ops.aten.index.Tensor, (source, plain)
        outcome = self._outcome(operator, args, {}, (operator, signature(args)))
        return self._hollow(outcome, leaves(args)), least

    def _hollow_of(self, shape: list[int], dtype: torch.dtype) -> Tensor:
        return self._memory.hollow(
            TensorMetadata.of(torch.empty(shape, dtype=dtype, device="meta"))
        )

    def _on_stand_ins(self, operator: Any, args: Any, kwargs: Any, selects: bool = False) -> Any:
        """The last resort: the real kernel, on made-up values in place of the unknown ones."""
        tensors = leaves((args, *kwargs.values()))
        unknown = [tensor for tensor in tensors if not self._memory.block(tensor).values]
        if sum(part.numel() for t in unknown for part in dense_parts(t)) > _MOST_STAND_INS:
            raise NotImplementedError(f"the size of what {operator} returns needs real values")
        swaps = {id(tensor): guesses.stand_in(tensor, selects) for tensor in unknown}
        originals = {id(swaps[id(tensor)]): tensor for tensor in unknown}
        args, kwargs = mapped(lambda tensor: swaps.get(id(tensor), tensor), (tuple(args), kwargs))
        return mapped(lambda tensor: originals.get(id(tensor), tensor), operator(*args, **kwargs))

    def _collective(self, operator: Any, args: Any) -> Any:
        """Other ranks are taken to send the counts and the indices that this one sends."""
        target, *rest = leaves(args) or [None]
        if target is not None and rest:
            source, block = rest[-1], self._memory.block(target)
            usable = self._memory.block(source).values and source.numel() and not block.hollow
            if usable and len(rest) == 1 and not target.is_floating_point():
                turns = torch.arange(target.numel()) % source.numel()
                target.copy_(source.flatten()[turns].view(target.shape))
            else:
                block.values = KnownValues.UNKNOWN
        *tensors, _ = torch_private.return_types(operator)
        work = torch_private.finished_work()
        return (args[0], work) if tensors else work

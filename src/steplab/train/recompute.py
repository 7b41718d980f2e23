"""Activation checkpointing for a model that was not written for it.

Each block's `forward` is replaced on the instance, so names, types and hooks stay as they were,
which torch's `checkpoint_wrapper` does not ensure. `torch.utils.checkpoint` alone restores only
torch's RNG state. A recomputation must also see the original inputs, lists, attributes and
key-value caches, and must leave them all unchanged.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from steplab.core.errors import Unsupported
from steplab.train import torch_private
from steplab.train.batches import items_of, map_tensors, tensors_in
from steplab.train.blocks import cut_chain, find_blocks, find_chains, forward_of, starts_in_place
from steplab.train.selective import SelectiveBlock, traced_contexts
from steplab.train.snapshots import BlockState, Snapshot


class Recompute:
    """Checkpoints a model's blocks, except inside `paused`."""

    def __init__(self, model: nn.Module, policy: str = "full") -> None:
        blocks = find_blocks(model)
        chains = find_chains(model)
        if not blocks:
            raise Unsupported(
                f"recompute finds no submodule to checkpoint in {type(model).__name__}; "
                "group its layers into modules, or turn recompute off"
            )
        self._parts: list[_Checkpointed] = []
        for block in blocks:
            if block in chains:
                runs = [nn.Sequential(*run) for run in cut_chain(block)]
                parts = [_Checkpointed(run, policy) for run in runs]
                block.forward = partial(_in_turn, [part.run for part in parts])
            else:
                parts = [_Checkpointed(block, policy)]
                block.forward = parts[0].run
            self._parts += parts

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Turns checkpointing off temporarily."""
        for part in self._parts:
            part.active = False
        try:
            yield
        finally:
            for part in self._parts:
                part.active = True


def _in_turn(functions: list[Callable[[Any], Any]], value: Any) -> Any:
    for function in functions:
        value = function(value)
    return value


class _Checkpointed:
    """One checkpointed block. Its first call runs on copies, to see if it overwrites inputs."""

    def __init__(self, block: nn.Module, policy: str) -> None:
        self.active = True
        self._forward = forward_of(block)
        self._options: dict[str, Any] = {"use_reentrant": False}
        self._traced_options = dict(self._options)
        if policy == "selective":
            self._options["context_fn"] = SelectiveBlock().contexts
            self._traced_options["context_fn"] = traced_contexts
        self._state = BlockState(block)
        self._starts_in_place = starts_in_place(block)
        self._needs_cache = getattr(block, "_can_checkpoint_with_cache", False)
        self._first_call = True
        self._overwrites = False

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Replaces the block's `forward`."""
        if not (self.active and torch.is_grad_enabled()):
            return self._forward(*args, **kwargs)
        if not self._needs_cache:
            args = tuple(_without_cache(value) for value in args)
            kwargs = {key: _without_cache(value) for key, value in kwargs.items()}
        if torch.compiler.is_compiling():
            return self._run_traced(args, kwargs)
        call = args, kwargs
        run = self._run_on_copies if self._first_call or self._overwrites else self._run_directly
        with self._state.first_run(_objects_in(call)) as saved:
            output = run(call, saved)
        self._first_call = False
        return output

    def _run_directly(self, call: Any, saved: Snapshot) -> Any:
        # Passing the tensors to `checkpoint` lets autograd notice if one is changed later.
        return checkpoint(self._replayable(call, saved), *tensors_in(call), **self._options)

    def _run_on_copies(self, call: Any, saved: Snapshot) -> Any:
        """The block gets copies of its inputs, and what it does to them is copied back."""
        given = (t for t in (*call[0], *call[1].values()) if isinstance(t, Tensor))
        inputs = list(dict.fromkeys(t for t in given if t.is_floating_point()))
        run = self._replayable(call, saved)

        def on_copies(*kept: Tensor) -> Any:
            copies = {old: new.clone() for old, new in zip(inputs, kept, strict=True)}
            output = run(swap=copies)
            return output, {old: new for old, new in copies.items() if torch_private.version(new)}

        kept = [tensor.clone() for tensor in inputs]
        output, changed = checkpoint(on_copies, *kept, **self._options)
        for tensor, value in changed.items():
            tensor.copy_(value)
        self._overwrites = self._overwrites or bool(changed)
        return output

    def _replayable(self, call: Any, saved: Snapshot) -> Callable[..., Any]:
        as_given = _new_containers(call)

        def run(*_: Tensor, swap: dict[Tensor, Tensor] | None = None) -> Any:
            again = torch_private.in_backward()
            args, kwargs = _new_containers(as_given) if again else call
            if swap:
                args = [_swapped(value, swap) for value in args]
                kwargs = {key: _swapped(value, swap) for key, value in kwargs.items()}
            with saved.restored() if again else nullcontext():
                return self._forward(*args, **kwargs)

        return run

    def _run_traced(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Under torch.compile, a pure graph is recomputed, so only overwritten inputs need care."""
        args = tuple(list(value) if type(value) is list else value for value in args)
        traced = partial(self._traced, [])
        if not self._starts_in_place:
            return checkpoint(traced, *args, **self._traced_options, **kwargs)
        output, changed = checkpoint(
            partial(_on_copy, traced), args[0].clone(), **self._traced_options
        )
        args[0].copy_(changed)
        return output

    def _traced(self, saved: list[Snapshot], /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._forward(*args, **kwargs)
        # A graph break has left this block to eager checkpointing.
        if saved:
            with saved[0].restored():
                return self._forward(*args, **kwargs)
        with self._state.first_run(_objects_in((args, kwargs))) as snapshot:
            saved.append(snapshot)
            return self._forward(*args, **kwargs)


def _on_copy(function: Callable[[Tensor], Any], tensor: Tensor) -> tuple[Any, Tensor]:
    copy = tensor.clone()
    return function(copy), copy.clone()


def _objects_in(nest: Any) -> list[Any]:
    """The leaves that are not tensors, such as a generator."""
    if isinstance(nest, Tensor):
        return []
    items = items_of(nest)
    return [nest] if items is None else [x for item in items.values() for x in _objects_in(item)]


def _new_containers(call: Any) -> Any:
    return map_tensors(lambda tensor: tensor, call, fresh=True)


def _swapped(value: Any, swap: dict[Tensor, Tensor]) -> Any:
    return swap.get(value, value) if isinstance(value, Tensor) else value


def _without_cache(value: Any) -> Any:
    """Replaces an empty key-value cache with None, since recomputation would append to it again."""
    if isinstance(value, Tensor) or not hasattr(value, "get_seq_length"):
        return value
    if value.get_seq_length():
        raise Unsupported(
            "recompute cannot rerun a block that reads a filled key-value cache; pass no cache, "
            "or turn recompute off"
        )
    return None

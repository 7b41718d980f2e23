"""Where the split begins, and the modules that are run on local tokens without looking inside."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from steplab.train.batches import map_tensors, tensors_in
from steplab.train.parallel.layout import per_token
from steplab.train.parallel.positions.ranks import ContextRanks
from steplab.train.parallel.positions.split import PositionSplit
from steplab.train.parallel.positions.split_tensor import SplitTensor, split_whole, whole_of
from steplab.train.patching import patched


@dataclass(frozen=True)
class SplitEntry:
    """A tensor that is split as soon as it appears."""

    source: str | int
    """The module whose first argument it is, or its index among the batch's tensors."""
    ndim: int
    dim: int

    def split_of(self, shape: tuple[int, ...], ranks: ContextRanks) -> PositionSplit | None:
        """None for a tensor that stays whole, such as one with fewer positions than ranks."""
        if not self._applies_to(shape, ranks):
            return None
        return PositionSplit.even(ranks, self.dim, shape[self.dim])

    def __call__(self, value: Any, ranks: ContextRanks) -> Any:
        if not isinstance(value, Tensor) or isinstance(value, SplitTensor):
            return value
        if not self._applies_to(value.shape, ranks):
            return value
        if torch.compiler.is_dynamo_compiling():
            return mark_entry(value, self.dim, ranks.key)
        return split_whole(value, PositionSplit.even(ranks, self.dim, value.shape[self.dim]))

    def _applies_to(self, shape: tuple[int, ...], ranks: ContextRanks) -> bool:
        return len(shape) == self.ndim and shape[self.dim] >= ranks.size


@torch.compiler.allow_in_graph
def mark_entry(tensor: Tensor, dim: int, ranks_key: int) -> Tensor:
    """Shows `compiling.py` where in Dynamo's graph the split begins."""
    return tensor.clone()


def split_batch(batch: Any, entries: Iterable[SplitEntry], ranks: ContextRanks) -> Any:
    own = {entry.source: entry for entry in entries if isinstance(entry.source, int)}
    if not own:
        return batch
    tensors = enumerate(tensors_in(batch))
    split = iter([own[at](tensor, ranks) if at in own else tensor for at, tensor in tensors])
    return map_tensors(lambda _: next(split), batch)


class EntryHooks:
    """Splits the entries' arguments while it is `active`. At other times the model runs whole and
    without communication, as when a script evaluates it on one rank."""

    def __init__(self, entries: Iterable[SplitEntry], ranks: ContextRanks) -> None:
        self._entries = {entry.source: entry for entry in entries if isinstance(entry.source, str)}
        self._ranks, self._active = ranks, False

    @property
    def modules(self) -> set[str]:
        return set(map(str, self._entries))

    def register(self) -> ExitStack:
        """Closing the result removes the hooks."""
        hooks = ExitStack()
        for name, entry in self._entries.items():
            module = self._ranks.model.get_submodule(str(name))
            hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, entry)))
        return hooks

    def active(self, active: bool = True) -> AbstractContextManager[None]:
        return patched(self, "_active", active)

    def _enter(self, entry: SplitEntry, module: nn.Module, args: Any) -> Any:
        return (entry(args[0], self._ranks), *args[1:]) if self._active and args else None


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """transformers' modules that take tokens, the indices of their experts, and their weights."""
    return {name: module for name, module in model.named_modules() if _is_experts(module)}


def _is_experts(module: nn.Module) -> bool:
    kinds = [kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers.")]
    if not kinds or not (kinds[0].__name__.endswith("Experts") or hasattr(module, "_apply_gate")):
        return False
    names = list(inspect.signature(kinds[0].forward).parameters)  # type: ignore[attr-defined]
    return len(names) == 4 and "weight" in names[3]


def on_local_tokens(forward: Callable[..., Any]) -> Callable[..., Any]:
    """The forward pass of an experts module, which sorts its tokens by expert."""
    marked = per_token(forward)

    @wraps(forward)
    def run(hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(hidden, SplitTensor):
            args, kwargs = map_tensors(whole_of, (args, kwargs))
            return forward(hidden, *args, **kwargs)
        split = hidden.split_at
        args, kwargs = map_tensors(
            lambda t: t if isinstance(t, SplitTensor) else split_whole(t, split), (args, kwargs)
        )
        return marked(hidden, *args, **kwargs)

    return run

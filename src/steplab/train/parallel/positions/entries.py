"""Where the split begins, and the modules that are run on local tokens without looking inside."""

import inspect
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial, wraps
from itertools import count
from typing import Any

from torch import Tensor, nn

from steplab.train.batches import map_tensors
from steplab.train.parallel.layout import per_token
from steplab.train.parallel.positions.ranks import ContextRanks
from steplab.train.parallel.positions.split import PositionSplit
from steplab.train.parallel.positions.split_tensor import SplitTensor, split_whole, whole_of


@dataclass(frozen=True)
class SplitEntry:
    """A tensor that is split as soon as it appears."""

    source: str | int
    """The module whose first argument it is, or its index among the batch's tensors."""
    ndim: int
    dim: int

    def split_of(self, shape: tuple[int, ...], ranks: ContextRanks) -> PositionSplit | None:
        """None for a tensor that stays whole, such as a sequence with fewer positions than ranks."""
        if len(shape) != self.ndim or shape[self.dim] < ranks.size:
            return None
        return PositionSplit.even(ranks, self.dim, shape[self.dim])

    def __call__(self, value: Any, ranks: ContextRanks) -> Any:
        if not isinstance(value, Tensor) or isinstance(value, SplitTensor):
            return value
        split = self.split_of(value.shape, ranks)
        return split_whole(value, split) if split else value


def split_batch(batch: Any, entries: Iterable[SplitEntry], ranks: ContextRanks) -> Any:
    own = {entry.source: entry for entry in entries if isinstance(entry.source, int)}
    if not own:
        return batch
    places = count()
    return map_tensors(lambda t: own[at](t, ranks) if (at := next(places)) in own else t, batch)


def hook_entries(entries: Iterable[SplitEntry], ranks: ContextRanks) -> ExitStack:
    """Closing the result removes the hooks."""
    hooks = ExitStack()
    for entry in entries:
        if isinstance(entry.source, str):
            module = ranks.model.get_submodule(entry.source)
            hooks.enter_context(module.register_forward_pre_hook(partial(_enter, entry, ranks)))
    return hooks


def _enter(entry: SplitEntry, ranks: ContextRanks, module: nn.Module, args: Any) -> Any:
    return (entry(args[0], ranks), *args[1:]) if args else None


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

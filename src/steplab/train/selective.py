"""Selective recomputation: keeps attention's outputs and every second matrix product's.

Under torch.compile this is a policy for torch's selective checkpointing. In eager mode torch's own
cache is not enough. It raises, or misses the change, when a kept tensor is changed in place. It
skips attention's dropout, after which a block's later dropout draws other masks. And it allows only
one backward pass. So `torch.utils.checkpoint` gets the two modes below as its contexts.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

from steplab.train import torch_private
from steplab.train.batches import map_tensors, tensors_in

# `bmm` is left out: in attention written by hand, its output grows with the square of the length.
_PRODUCTS = {
    f"aten::{name}"
    for name in ("mm", "addmm", "_scaled_mm", "_scaled_mm_v2", "_grouped_mm", "_scaled_grouped_mm")
}
_ATTENTION = {
    f"aten::_scaled_dot_product_{name}"
    for name in ("flash_attention", "flash_attention_for_cpu", "efficient_attention")
} | {"aten::_scaled_dot_product_cudnn_attention"}
_COLLECTIVES = {"_c10d_functional::reduce_scatter_tensor", "_c10d_functional::all_to_all_single"}
_CANDIDATES = _PRODUCTS | _ATTENTION | _COLLECTIVES

_LIVE: WeakSet["_ReusingOutputs"] = WeakSet()


def selective_contexts() -> tuple[Any, Any]:
    """The `context_fn` of `torch.utils.checkpoint`."""
    if torch_private.is_tracing():
        return _contexts_for_compiler()
    keeping = _KeepingOutputs()
    return keeping, _ReusingOutputs(keeping.kept)


def kept_bytes() -> int:
    """The size of all outputs that are now kept. Autograd does not know of them."""
    entries = (entry for mode in _LIVE for entry in mode.kept.values())
    return sum(tensor.nbytes for entry in entries for tensor in tensors_in(entry.output))


class _KeepRule:
    """Decides for the operators of one run of a block, in order."""

    def __init__(self) -> None:
        self._products = 0

    def keeps(self, name: str) -> bool:
        self._products += name in _PRODUCTS
        return self._products % 2 == 1 if name in _PRODUCTS else name in _CANDIDATES


def _contexts_for_compiler() -> tuple[Any, Any]:
    rules = {False: _KeepRule(), True: _KeepRule()}  # older torch asks again as it recomputes

    def policy(context: Any, operator: Any, *_: Any, **__: Any) -> CheckpointPolicy:
        keeps = rules[context.is_recompute].keeps(operator.name())
        return CheckpointPolicy.MUST_SAVE if keeps else CheckpointPolicy.PREFER_RECOMPUTE

    # The compiler records a graph without changes in place, and never reads the cache.
    return create_selective_checkpoint_contexts(policy, allow_cache_entry_mutation=True)


@dataclass
class _KeptOutput:
    output: Any
    is_collective: bool
    rng_after: tuple[torch.Generator, Tensor] | None

    def copy_output(self) -> None:
        if self.is_collective:
            torch_private.wait_for_collective(self.output)
        self.output = map_tensors(torch.clone, self.output)


_Key = tuple[str, int]
"""An operator, and how often the block has called it."""


class _KeepingOutputs(torch_private.OperatorMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.kept: dict[_Key, _KeptOutput] = {}
        self._rule, self._calls = _KeepRule(), Counter[str]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.kept and (written := torch_private.storages_written(func, args, kwargs)):
            for entry in self.kept.values():
                if not written.isdisjoint(torch_private.storages_of(tensors_in(entry.output))):
                    entry.copy_output()
        output = func(*args, **kwargs)
        if (name := func.name()) in _CANDIDATES:
            self._calls[name] += 1
            tensors = tensors_in(output)
            if self._rule.keeps(name) and all(_is_plain(tensor) for tensor in tensors):
                rng = _rng_state(tensors[0].device) if name in _ATTENTION else None
                kept = map_tensors(Tensor.detach, output)
                self.kept[name, self._calls[name]] = _KeptOutput(kept, name in _COLLECTIVES, rng)
        return output

    def __exit__(self, *error: Any) -> None:
        """An output that is still in use after the block could be changed unseen."""
        super().__exit__(*error)
        for key, entry in list(self.kept.items()):
            if any(map(torch_private.shares_storage, tensors_in(entry.output))):
                if entry.is_collective:  # all ranks must skip the same collectives
                    entry.copy_output()
                else:
                    del self.kept[key]


class _ReusingOutputs(torch_private.OperatorMode):
    """Hands each output out once. A second backward pass computes it again."""

    supports_higher_order_operators = True

    def __init__(self, kept: dict[_Key, _KeptOutput]) -> None:
        super().__init__()
        self.kept = kept
        _LIVE.add(self)

    def __enter__(self) -> Any:
        self._calls = Counter[str]()
        return super().__enter__()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := func.name()) in _CANDIDATES:
            self._calls[name] += 1
            if entry := self.kept.pop((name, self._calls[name]), None):
                if entry.rng_after:
                    entry.rng_after[0].set_state(entry.rng_after[1])
                return entry.output
        return func(*args, **(kwargs or {}))


def _is_plain(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided


def _rng_state(device: torch.device) -> tuple[torch.Generator, Tensor]:
    on_gpu = device.type == "cuda"
    generator = torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
    return generator, generator.get_state()

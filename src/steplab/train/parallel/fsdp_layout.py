"""Decides which parameters FSDP shards, and which of them are gathered together."""

import copy
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steplab.train import torch_private
from steplab.train.batches import tensors_in
from steplab.train.blocks import find_blocks, find_chains
from steplab.train.gradient_hooks import has_hooks
from steplab.train.parallel.fsdp_units import Places
from steplab.train.parallel.replicas import ModelWithLoss, sparse_parameters
from steplab.train.parameters import parameter_like
from steplab.train.pipeline.rollback import variables_restored
from steplab.train.rank_tensors import RankTensors

_WORTH_A_WARNING = 0.1
_SHARDS_BYTES = torch.__version__ >= "2.14"
"""Whether FSDP2 is known to shard `uint8` parameters, which hold quantized weights."""
_SMALL = 2**14


def shardable(rank_tensors: RankTensors) -> dict[str, Places]:
    """The rank's parameters that FSDP2 can shard, each with the attributes that hold it.

    The rest stay replicated: scalars, embeddings with sparse gradients, parameters whose dtype is
    not the model's main one, and those with hooks or of a `Parameter` subclass.
    """
    model = rank_tensors.model
    sizes: Counter[torch.dtype] = Counter()
    places = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places[parameter].append((module, name))
            if parameter.is_floating_point():
                sizes[parameter.dtype] += parameter.numel()
    main = max(sizes, key=lambda dtype: sizes[dtype], default=None)
    whole = sparse_parameters(model) | _customised(rank_tensors)
    return {
        name: places[p]
        for name, p in rank_tensors.named_parameters()
        if p.ndim and p.numel() and not p.is_sparse and p not in whole
        if p.dtype == main or (p.dtype == torch.uint8 and _SHARDS_BYTES)
    }


def _customised(rank_tensors: RankTensors) -> set[Tensor]:
    """Parameters with hooks or of a subclass, whose code would not expect a `DTensor` shard."""
    found = {
        name: p
        for name, p in rank_tensors.named_parameters()
        if has_hooks(p) or not (type(p) is nn.Parameter or hasattr(p, "fsdp_pre_all_gather"))
    }
    share = sum(p.numel() for p in found.values()) / max(
        1, sum(p.numel() for p in rank_tensors.parameters())
    )
    if share > _WORTH_A_WARNING:
        warnings.warn(
            f"FSDP leaves {share:.0%} of the weights unsharded, such as {next(iter(found))}, "
            "because they have gradient hooks or belong to a subclass of nn.Parameter",
            stacklevel=2,
        )
    return set(found.values())


def own_parameters(model: nn.Module, places: dict[str, Places]) -> dict[nn.Module, list[str]]:
    """The model's blocks, each with the parameters that are registered in it and nowhere else."""
    blocks = list(dict.fromkeys(_blocks(model)))
    around = defaultdict(list)
    for block in blocks:
        for module in block.modules():
            around[module].append(block)
    owned = defaultdict(list)
    for name, found in places.items():
        first, *others = (around[module] for module, _ in found)
        if len(first) == 1 and all(other == first for other in others):
            owned[first[0]].append(name)
    return dict(owned)


def _blocks(model: nn.Module) -> Iterator[nn.Module]:
    chains = find_chains(model)
    for block in find_blocks(model):
        # A recomputed chain reruns several layers at once, so it must stay one block.
        yield from block.children() if block in chains and "forward" not in vars(block) else [block]


def used_outside_blocks(
    objective: ModelWithLoss, owned: dict[nn.Module, list[str]], batch: Any
) -> set[str]:
    """The parameters that one forward pass uses outside their own block's `forward`."""
    # The pass runs on a copy, so it cannot change the model. Only large weights are shared.
    copies: dict[int, Any] = {
        id(p): parameter_like(p, p.detach().clone()) if p.numel() <= _SMALL else p
        for p in objective.model.parameters()
    }
    model = copy.deepcopy(objective.model, copies)
    watch = _UsageWatcher(dict(model.named_parameters()))
    for block, names in owned.items():
        block_copy = copies[id(block)]
        block_copy.forward = partial(watch.inside, names, block_copy.forward)
    with variables_restored(objective.model, objective.loss), torch.no_grad(), watch:
        objective.loss(model, batch)
    return watch.used_outside


class _UsageWatcher(torch_private.OperatorMode):
    def __init__(self, parameters: dict[str, nn.Parameter]) -> None:
        super().__init__()
        self.used_outside: set[str] = set()
        self._names: dict[Tensor, str] = {p: name for name, p in parameters.items()}
        self._open: list[Sequence[str]] = []

    def inside(
        self, names: list[str], forward: Callable[..., Any], /, *args: Any, **keys: Any
    ) -> Any:
        if self._open:
            self.used_outside.update(names)
        self._open.append(names)
        try:
            return forward(*args, **keys)
        finally:
            self._open.pop()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            name = self._names.get(tensor)
            if name and not (self._open and name in self._open[0]):
                self.used_outside.add(name)
        return func(*args, **(kwargs or {}))

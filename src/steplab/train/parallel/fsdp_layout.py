"""Decides which parameters FSDP shards, and which of them are gathered together."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from steplab.train.blocks import find_blocks, find_chains
from steplab.train.gradient_hooks import has_hooks
from steplab.train.parallel import shards
from steplab.train.parallel.replicas import sparse_parameters
from steplab.train.rank_tensors import RankTensors

Places = Sequence[tuple[nn.Module, str]]
"""The attributes at which one parameter is registered: several if it is tied."""

_WORTH_A_WARNING = 0.1
_SHARDS_BYTES = torch.__version__ >= "2.14"
"""Whether FSDP2 is known to shard `uint8` parameters, which hold quantized weights."""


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
        if has_hooks(p) or not _is_known_to_fsdp(p)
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


def _is_known_to_fsdp(weight: Tensor) -> bool:
    gathers_itself = hasattr(weight, "fsdp_pre_all_gather")
    return type(weight) is nn.Parameter or shards.is_sharded(weight) or gathers_itself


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

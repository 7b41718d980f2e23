"""Reading and writing by index. An entry stays on the rank that holds it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from steplab.train.parallel.positions.refusal import MIXES, UNKNOWN, NoSplitRule
from steplab.train.parallel.positions.rules.table import rule
from steplab.train.parallel.positions.split import PositionSplit
from steplab.train.parallel.positions.split_tensor import (
    SplitTensor,
    TorchCall,
    broadcast_part,
    part_of,
    whole_of,
)

_ALL = slice(None)


@dataclass(frozen=True)
class _Selection:
    index: tuple[Any, ...]
    """Into the local tensor."""
    split: PositionSplit
    """Of what it selects."""
    ndim: int
    unflattened: tuple[int, ...] | None = None
    """The shape that the split dimension must be given afterwards, if it is not one dimension."""


@rule("__getitem__")
def _get(call: TorchCall) -> Any:
    tensor, index = call.args
    if not isinstance(tensor, SplitTensor):
        if isinstance(index, SplitTensor) and index.dtype in (torch.long, torch.int):
            return call.result(tensor[index.local], index.split_at)
        raise NoSplitRule(UNKNOWN)
    chosen = _select(tensor, index)
    result: Tensor = SplitTensor.of(tensor.local[chosen.index], chosen.split)
    if chosen.unflattened == ():
        # It is a copy where torch gives a view. Autograd forbids changes to what unbind returns.
        return whole_of(result).unbind(chosen.split.dim)[0]
    return result.unflatten(chosen.split.dim, chosen.unflattened) if chosen.unflattened else result


@rule("__setitem__")
def _set(call: TorchCall) -> None:
    tensor, index, value = call.args
    chosen = _select(tensor, index)
    if isinstance(value, Tensor) and value.ndim:
        if chosen.unflattened:
            raise NoSplitRule(UNKNOWN)
        if chosen.unflattened == () and (at := chosen.split.dim - chosen.ndim) + value.ndim >= -1:
            value = value.unsqueeze(at)
        value = broadcast_part(value, chosen.split, chosen.ndim)
    tensor.local[chosen.index] = value


def _select(tensor: SplitTensor, index: Any) -> _Selection:
    entries, split = _entries(index, tensor.ndim), tensor.split_at
    at = [place for place, entry in enumerate(entries) if entry is not None][split.dim]
    entry, unflattened = entries[at], None
    if isinstance(entry, int):
        # Pooling reads the first or the last position. Reading them all in turn is a recurrence.
        if entry not in (0, -1, split.length - 1):
            raise NoSplitRule("it reads a single position other than the first or the last")
        entry, unflattened = slice(entry, entry + 1 or None), ()
    if isinstance(entry, slice):
        if not (found := split.sliced(entry)):
            raise NoSplitRule(UNKNOWN)
        split, entries[at] = found
    else:
        places = [place for place, each in enumerate(entries) if isinstance(each, Tensor)]
        indices = torch.broadcast_tensors(*(entries[p].to(entry.device) for p in places))
        split, own, local = split.locate(indices[places.index(at)].flatten())
        for place, each in zip(places, indices, strict=True):
            entries[place] = local if place == at else each.flatten()[own]
        unflattened = tuple(indices[0].shape) if indices[0].ndim > 1 else None
    dims = _result_dims(entries)
    wanted = at if isinstance(entry, slice) else None
    return _Selection(tuple(entries), split.at(dims.index(wanted)), len(dims), unflattened)


def _entries(index: Any, ndim: int) -> list[Any]:
    """An integer, a slice or a tensor of integers for each dimension, and None for new ones."""
    entries: list[Any] = []
    for entry in index if isinstance(index, tuple) else (index,):
        entry = torch.as_tensor(entry) if isinstance(entry, list | range) else whole_of(entry)
        is_mask = isinstance(entry, Tensor) and entry.dtype in (torch.bool, torch.uint8)
        if is_mask and entry.ndim:
            entries += entry.nonzero(as_tuple=True)
        elif is_mask or isinstance(entry, bool):
            raise NoSplitRule(UNKNOWN)
        elif entry is None or entry is ... or isinstance(entry, slice):
            entries.append(entry)
        else:
            entries.append(torch.as_tensor(entry) if getattr(entry, "ndim", 0) else int(entry))
    missing = ndim - sum(entry is not None and entry is not ... for entry in entries)
    at = next((place for place, entry in enumerate(entries) if entry is ...), len(entries))
    return [*entries[:at], *[_ALL] * missing, *entries[at + 1 :]]


def _result_dims(entries: list[Any]) -> list[int | None]:
    """The entry that each dimension of the result comes from. None stands for the tensors."""
    kept = [place for place, entry in enumerate(entries) if not isinstance(entry, int)]
    tensors = [at for at, place in enumerate(kept) if isinstance(entries[place], Tensor)]
    dims: list[int | None] = [place for at, place in enumerate(kept) if at not in tensors]
    if tensors:
        start = tensors[0] if tensors[-1] - tensors[0] == len(tensors) - 1 else 0
        dims[start:start] = [None] * max(entries[kept[at]].ndim for at in tensors)
    return dims


@rule("index_select")
def _index_select(call: TorchCall) -> Any:
    tensor = call.input
    dim = call.argument(1, "dim") % tensor.ndim
    return tensor[(*[_ALL] * dim, call.argument(2, "index").reshape(-1))]


@rule("masked_select")
def _masked_select(call: TorchCall) -> Any:
    tensor = call.input
    return tensor[call.argument(1, "mask").expand(tensor.shape)]


@rule("masked_scatter masked_scatter_")
def _masked_scatter(call: TorchCall) -> Any:
    """As a multimodal model puts an image's features among its tokens."""
    tensor = call.input if call.writes else call.input.clone()
    mask = whole_of(call.argument(1, "mask")).expand(tensor.shape)
    tensor[mask] = whole_of(call.argument(2, "source")).flatten()[: int(mask.sum())]
    return tensor


@rule("index_add index_add_ index_copy index_copy_")
def _index_add(call: TorchCall) -> Any:
    tensor, split = call.input, call.split
    dim, index = call.argument(1, "dim") % tensor.ndim, whole_of(call.argument(2, "index"))
    chosen = split
    if dim == split.dim:
        chosen, _, index = split.locate(index)
    source = part_of(call.argument(3, "source"), chosen)
    scale = {key: value for key, value in call.kwargs.items() if key == "alpha"}
    return call.result(call.func(tensor.local, dim, index, source, **scale), split)


@rule("gather take_along_dim scatter scatter_ scatter_add scatter_add_")
@rule("scatter_reduce scatter_reduce_")
def _gather(call: TorchCall) -> Any:
    """Along another dimension, each position has indices of its own."""
    split, tensors = call.split, call.tensors
    dim = call.argument(2 if call.name == "take_along_dim" else 1, "dim")
    if dim is None or dim % tensors[0].ndim == split.dim:
        raise NoSplitRule(MIXES)
    if any(each.shape[split.dim] != split.length for each in tensors):
        raise NoSplitRule(UNKNOWN)
    return call.result(call.on(lambda each: part_of(each, split)), split)

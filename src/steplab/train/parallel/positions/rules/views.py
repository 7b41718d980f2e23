"""Calls that change a tensor's shape, or join tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steplab.train.parallel.positions.refusal import MIXES, NoSplitRule
from steplab.train.parallel.positions.rules.table import rule
from steplab.train.parallel.positions.split_tensor import (
    SplitTensor,
    TorchCall,
    local_of,
    part_of,
)


def _without_data(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _sizes(call: TorchCall) -> list[int]:
    """Sizes that are given either one by one or as a sequence."""
    given = [*call.args[1:], *(v for key, v in call.kwargs.items() if key != "input")]
    return [int(size) for size in (given[0] if isinstance(given[0], Sequence) else given)]


@rule("view reshape view_as reshape_as flatten unflatten ravel squeeze unsqueeze")
def _reshape(call: TorchCall) -> Any:
    tensor = call.argument(0, "input")
    if not isinstance(tensor, SplitTensor):
        return call.on(lambda each: each if each is tensor else _without_data(each))
    if isinstance(call.argument(1, "dtype"), torch.dtype):
        return _last_dimension(call)
    old, new = tensor.shape, call.on(_without_data).shape
    if split := tensor.split_at.reshaped(old, new):
        return SplitTensor.of(tensor.local.reshape(split.local_shape(new)), split)
    if tensor.split_at.length == 1:
        return tensor.gather_positions().reshape(new)
    raise NoSplitRule(
        f"the shape {tuple(new)} spreads the positions of {tuple(old)} over several dimensions"
    )


@rule("view_as_complex")
def _last_dimension(call: TorchCall) -> Any:
    if call.split.dim == call.input.ndim - 1:
        raise NoSplitRule(MIXES)
    return call.result(call.on_input(), call.split)


@rule("transpose swapaxes swapdims permute movedim moveaxis t T mT")
def _permute(call: TorchCall) -> Any:
    sizes = [1 + (dim == call.split.dim) for dim in range(call.input.ndim)]
    moved = call.on(lambda _: torch.empty(sizes, device="meta"))
    return call.result(call.on_input(), call.split.at(moved.shape.index(2)))


@rule("expand expand_as broadcast_to")
def _expand(call: TorchCall) -> Any:
    tensor = call.argument(0, "input")
    shape = call.on(_without_data).shape
    if not isinstance(tensor, SplitTensor):
        return tensor.expand(shape)
    split = tensor.split_at.at(tensor.split_at.dim + len(shape) - tensor.ndim)
    if shape[split.dim] != split.length:
        return tensor.gather_positions().expand(shape)
    return SplitTensor.of(tensor.local.expand(split.local_shape(shape)), split)


@rule("broadcast_tensors")
def _broadcast(call: TorchCall) -> Any:
    shape = torch.broadcast_shapes(*(each.shape for each in call.tensors))
    return tuple(each.expand(shape) for each in call.tensors)


@rule("repeat tile")
def _repeat(call: TorchCall) -> Any:
    counts, result = _sizes(call), call.on_input()
    split = call.split.at(call.split.dim + result.ndim - call.input.ndim)
    counts = [1] * (result.ndim - len(counts)) + counts
    return call.result(result, split.with_runs(split.runs * counts[split.dim]))


@rule("stack")
def _stack(call: TorchCall) -> Any:
    dim = call.argument(1, "dim", 0)
    return torch.cat([each.unsqueeze(dim) for each in call.argument(0, "tensors")], dim)


@rule("cat concat concatenate")
def _cat(call: TorchCall) -> Any:
    split, given = call.split, call.argument(0, "tensors")
    ndim = max(each.ndim for each in given)
    tensors = [each for each in given if each.ndim == ndim]  # cat skips empty vectors
    dim = call.argument(1, "dim", 0) % ndim
    if dim != split.dim:
        parts = [part_of(each, split) for each in tensors]
        return SplitTensor.of(torch.cat(parts, dim), split)
    # A whole tensor, such as a class token, goes to the rank that holds its neighbour.
    runs: list[tuple[int, int]] = []
    parts = []
    for each in tensors:
        if isinstance(each, SplitTensor):
            own = each.split_at.at(dim)
            parts.append(part_of(each, own))
        else:
            own = split.with_runs([(runs[-1][0] if runs else 0, each.shape[dim])])
            parts.append(own.part(each))
        runs += own.runs
    return SplitTensor.of(torch.cat(parts, dim), split.with_runs(runs))


@rule("pad")
def _pad(call: TorchCall) -> Any:
    tensor, split, widths = call.input, call.split, list(call.argument(1, "pad"))
    at = 2 * (tensor.ndim - 1 - split.dim)
    if not any(widths[at : at + 2]):
        return call.result(call.on_input(), split)
    if call.argument(2, "mode", "constant") != "constant":
        raise NoSplitRule(MIXES)
    (before, after), widths[at : at + 2] = widths[at : at + 2], (0, 0)
    value = call.argument(3, "value") or 0
    tensor = call.func(tensor, widths, value=value)
    start = max(0, -before)
    kept = tensor.narrow(split.dim, start, split.length - start - max(0, -after))
    shape = tensor.shape
    first, last = (
        local_of(tensor).new_full((*shape[: split.dim], max(0, n), *shape[split.dim + 1 :]), value)
        for n in (before, after)
    )
    return torch.cat([first, kept, last], split.dim)


@rule("repeat_interleave")
def _repeat_interleave(call: TorchCall) -> Any:
    tensor, repeats, dim = call.input, call.argument(1, "repeats"), call.argument(2, "dim")
    if dim is None:
        return tensor.flatten().repeat_interleave(repeats, 0)
    split = call.split
    if dim % tensor.ndim != split.dim:
        return call.result(call.on_input(), split)
    if not isinstance(repeats, int):
        raise NoSplitRule(MIXES)
    longer = split.with_runs((rank, count * repeats) for rank, count in split.runs)
    return SplitTensor.of(tensor.local.repeat_interleave(repeats, dim), longer)

"""Calls that work along some dimensions. Along the positions, only slices and reductions run."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from steplab.train.parallel.positions.refusal import MIXES, NoSplitRule
from steplab.train.parallel.positions.rules.pointwise import pointwise
from steplab.train.parallel.positions.rules.table import rule
from steplab.train.parallel.positions.split_tensor import SplitTensor, TorchCall

_DIM_ARGUMENTS = {
    "sum mean amax amin max min argmax argmin logsumexp prod any all count_nonzero": (1, None),
    "var std var_mean std_mean median nansum softmax log_softmax": (1, None),
    "nanmean softmin index_fill index_fill_": (1, None),
    "cumsum cumprod cummax cummin logcumsumexp select narrow flip": (1, None),
    "sort argsort glu": (1, -1),
    "unbind": (1, 0),
    "topk kthvalue diff": (2, -1),
    "split split_with_sizes chunk tensor_split": (2, 0),
    "norm linalg_norm linalg_vector_norm roll": (2, None),
    "normalize": (2, 1),
}
"""The place of the argument that names the dimensions, and its default. None is all of them."""
_DIM_ARGUMENT = {name: at for names, at in _DIM_ARGUMENTS.items() for name in names.split()}


@rule(" ".join(_DIM_ARGUMENT))
def _along(call: TorchCall) -> Any:
    if call.name in ("max", "min") and len(call.tensors) == 2:
        return pointwise(call)
    tensor, split, dims = call.input, call.split, _dims(call)
    if split.dim in dims:
        return _along_positions(call, dims)
    result = call.on_input()
    first = result if isinstance(result, Tensor) else result[0]
    removed = sum(dim < split.dim for dim in dims) if first.ndim < tensor.ndim else 0
    return call.result(result, split.at(split.dim - removed))


def _dims(call: TorchCall) -> list[int]:
    position, default = _DIM_ARGUMENT[call.name]
    given = call.argument(position, "dims" if call.name in ("flip", "roll") else "dim", default)
    if call.name == "flip" and isinstance(given, int):
        given = call.args[1:]
    ndim = call.input.ndim
    if given is None or isinstance(given, bool):  # as in `var(True)`
        return list(range(ndim))
    return [
        dim % ndim for dim in (given if isinstance(given, Sequence) else [given]) or range(ndim)
    ]


def _along_positions(call: TorchCall, dims: list[int]) -> Any:
    tensor, name, dim = call.input, call.name, call.split.dim
    before = (slice(None),) * dim
    if name == "select":
        return tensor[(*before, call.argument(2, "index"))]
    if name == "narrow":
        start = int(call.argument(2, "start"))
        start += call.split.length * (start < 0)
        return tensor[(*before, slice(start, start + call.argument(3, "length")))]
    if name in ("split", "split_with_sizes", "chunk", "tensor_split"):
        meta = torch.empty(tensor.shape, device="meta")
        sizes = [piece.shape[dim] for piece in call.on(lambda t: meta if t is tensor else t)]
        ends = zip(sizes, accumulate(sizes), strict=True)
        return tuple(tensor[(*before, slice(end - size, end))] for size, end in ends)
    if name in ("sum", "mean"):
        return _sum(call, dims)
    if name in _GATHERED or (name in ("max", "min") and len(dims) > 1):
        return _reduce_twice(call, dims)
    if name in _STATISTICS:
        return call.on(lambda each: tensor.gather_positions() if each is tensor else each)
    raise NoSplitRule(MIXES)


_GATHERED = {"amax", "amin", "logsumexp", "any", "all"}
_STATISTICS = {"max", "min", "argmax", "argmin", "var", "std", "norm", "linalg_vector_norm"}
"""Reductions that are rare over positions, and so are computed from the whole tensor."""


def _keeps_dims(call: TorchCall) -> bool:
    return bool(call.argument(2, "keepdim", call.kwargs.get("keepdims")))


def _sum(call: TorchCall, dims: list[int]) -> Tensor:
    tensor = call.input
    # The call on no elements tells the dtype, which autocast may have widened.
    dtype = torch.sum(tensor.local.new_empty(0), dtype=call.kwargs.get("dtype")).dtype
    wide = torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype
    total = call.split.ranks.sum(tensor.local.sum(dims, _keeps_dims(call), dtype=wide))
    if call.name == "mean":
        total = total / math.prod(tensor.shape[dim] for dim in dims)
    return total.to(dtype)


def _reduce_twice(call: TorchCall, dims: list[int]) -> Tensor:
    """Over the other dimensions first, so that little is left to gather."""
    reduce = getattr(torch, {"max": "amax", "min": "amin"}.get(call.name, call.name))
    tensor, others = call.input, [dim for dim in dims if dim != call.split.dim]
    if others:
        tensor = SplitTensor.of(reduce(tensor.local, others, keepdim=True), call.split)
    return reduce(tensor.gather_positions(), dims, keepdim=_keeps_dims(call))

"""Shrinks an operator that is too large to time. Its time is then scaled back up."""

import math
from typing import Any

from msgspec.structs import replace

from steplab.predict.operators import Array, Attention, Convolution, Matmul, Operator, Recurrent

_LEAST = 64  # below this length, the library would choose another kernel
_ROUNDS = 4


def footprint(op: Operator) -> int:
    """Bytes of all its tensors, including the rows of a table that it never reads."""
    return sum(array.bytes for array in (*op.inputs, *op.outputs))


def shrunk(op: Operator, most_bytes: float, most_flops: float) -> tuple[Operator, float] | None:
    """A version within these limits, and the factor to multiply its time by. None if none
    exists."""
    scale = 1.0
    for _ in range(_ROUNDS):
        excess = max(footprint(op) / most_bytes, op.flops / most_flops)
        if excess <= 1:
            return op, scale
        old, least = _longest(op)
        new = max(least, int(0.95 * old / excess) // least * least)
        if new >= old:
            return None
        smaller = _resized(op, old, new)
        scale *= _work(op) / _work(smaller)
        op = smaller
    return None


def _work(op: Operator) -> int:
    return op.flops or op.read + op.written or 1


def _longest(op: Operator) -> tuple[int, int]:
    """The length of the dimension to shorten, and what it must stay a multiple of."""
    if isinstance(op.sizes, Convolution | Attention | Recurrent):
        return op.sizes.batch, 2  # oneDNN has other kernels for a batch of one
    largest = max((*op.inputs, *op.outputs), key=lambda array: array.bytes)
    if isinstance(op.sizes, Matmul) and op.sizes.b > 2:
        return op.sizes.b, 2
    longest = max(largest.shape, default=1)
    outer = op.kind != "matmul" and longest not in largest.shape[-1:]
    return longest, 8 if outer else _LEAST


def _resized(op: Operator, old: int, new: int) -> Operator:
    """Resizes every dimension of length `old`, so that dimensions that must match still do."""
    by_batch = isinstance(op.sizes, Convolution | Attention | Recurrent)

    def change(value: Any) -> Any:
        if isinstance(value, Array):
            return _reshaped(value, old, new)
        if isinstance(value, tuple):
            return tuple(map(change, value))
        return (
            new if type(value) is int and value == old and old > _LEAST and not by_batch else value
        )

    smaller = replace(
        op,
        args=change(op.args),
        kwargs=change(op.kwargs),
        outputs=change(op.outputs),
        index_limit=op.index_limit and min(op.index_limit, new),
    )
    # A lookup reads only a few rows, so a smaller table does not reduce its traffic.
    whole = 2 * (op.read + op.written) > footprint(op)
    share = footprint(smaller) / footprint(op) if whole else 1
    flops = op.flops * (new / old) ** _exponent(op, old)
    sizes = op.sizes and _with_length(op.sizes, old, new)
    moved = {"read": int(op.read * share), "written": int(op.written * share)}
    return replace(smaller, sizes=sizes, flops=int(flops), **moved)


def _exponent(op: Operator, old: int) -> int:
    """How many of the sizes that multiply to its FLOPs are equal to `old`."""
    match op.sizes:
        case Matmul(b=b, m=m, n=n, k=k):
            return (b, m, n, k).count(old)
        case Convolution() as c:
            return (c.batch, c.in_channels, c.out_channels, *c.out_size).count(old)
        case Attention() as a:
            return (a.batch, a.heads, a.queries, a.keys, a.head_size).count(old)
        case Recurrent() as r:
            return (r.batch, r.steps, r.hidden, r.hidden).count(old)
    return 1


def _with_length(sizes: Any, old: int, new: int) -> Any:
    fields = (name for name in sizes.__struct_fields__ if getattr(sizes, name) == old)
    return replace(sizes, **dict.fromkeys(fields, new))


def _reshaped(array: Array, old: int, new: int) -> Array:
    """Dense, with its dimensions in the same order in memory."""
    if old not in array.shape:
        return array
    shape = tuple(new if size == old else size for size in array.shape)
    order = sorted(
        (d for d, step in enumerate(array.strides) if step), key=array.strides.__getitem__
    )
    strides = [0] * len(shape)
    for position, dimension in enumerate(order):
        strides[dimension] = math.prod(shape[inner] for inner in order[:position])
    return replace(array, shape=shape, strides=tuple(strides))

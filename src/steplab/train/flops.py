"""Counts a model's arithmetic: matrix products, convolutions, attention and recurrent layers.

torch's own formulas are the base. They miss attention on a CPU and fused recurrent layers, and
count a grouped convolution's weight gradient once for each group, so those are replaced.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils.flop_counter import flop_registry

from steplab.train import torch_private
from steplab.train.torch_private import OperatorMode, in_backward, map_leaves

aten = torch.ops.aten
Shape = Sequence[int]


def count_flops(work: Callable[[], object]) -> int:
    """The floating-point operations in `work()`, a multiply and an add being two."""
    fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # it hides a whole layer in one operator
    try:
        with _Counter() as counter:
            work()
    finally:
        torch.backends.mha.set_fastpath_enabled(fast_path)
    return counter.total


class _Counter(OperatorMode):
    total = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if in_backward() and torch.is_grad_enabled():  # a checkpoint is running forward again
            return result
        self.total += operator_flops(func, args, kwargs, result)
        return result


def operator_flops(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """The share of one call of an operator in the count."""
    if own := _FORMULAS.get(func.overloadpacket):
        return own(*map_leaves(lambda leaf: getattr(leaf, "shape", leaf), args))
    stock = flop_registry.get(func.overloadpacket)
    return stock(*args, **kwargs, out_val=result) if stock else 0


def _convolution_backward(output: Shape, source: Shape, weight: Shape, *rest: Any, **_: Any) -> int:
    transposed, wanted = rest[4], rest[7]
    positions = source if transposed else output
    forward = 2 * positions[0] * math.prod(positions[2:]) * math.prod(weight)
    return forward * sum(wanted[:2])


def _attention(query: Shape, key: Shape, value: Shape, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


def _attention_backward(
    _: Shape, query: Shape, key: Shape, value: Shape, *__: Any, **___: Any
) -> int:
    # Fused kernels compute the scores again, which is their cost and not the model's.
    return 2 * _attention(query, key, value)


def _recurrent(source: Shape, weights: Sequence[Shape]) -> int:
    return 2 * math.prod(source[:-1]) * sum(math.prod(w) for w in weights if len(w) == 2)


_FORMULAS: dict[Any, Callable[..., int]] = {
    aten.convolution_backward: _convolution_backward,
    aten.mv: lambda matrix, *_, **__: 2 * math.prod(matrix),
    aten.addmv: lambda bias, matrix, *_, **__: 2 * math.prod(matrix),
    torch_private.ATTENTION_ON_CPU: _attention,
    **dict.fromkeys(torch_private.ATTENTION_BACKWARDS, _attention_backward),
    aten.mkldnn_rnn_layer: lambda x, *rest, **_: _recurrent(x, rest[:2]),
    aten.mkldnn_rnn_layer_backward: lambda x, *rest, **_: 2 * _recurrent(x, rest[:2]),
    torch_private.CUDNN_RNN: lambda x, weights, *_, **__: _recurrent(x, weights),
    torch_private.CUDNN_RNN_BACKWARD: lambda x, weights, *_, **__: 2 * _recurrent(x, weights),
}

"""Matrix products. Each dimension gets a label, as in einsum."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from steplab.train.parallel.positions.refusal import MIXES, UNKNOWN, NoSplitRule
from steplab.train.parallel.positions.rules.table import rule
from steplab.train.parallel.positions.split_tensor import (
    SplitTensor,
    TorchCall,
    broadcast_part,
    part_of,
)

_EAGER_ATTENTION = (
    "it multiplies positions with each other, as eager attention does; call "
    "scaled_dot_product_attention instead (attention=sdpa for a transformers model, "
    "need_weights=False for nn.MultiheadAttention)"
)
Labels = list[int | str]


def _product(
    operands: Sequence[Tensor],
    labels: Sequence[Labels],
    output: Labels,
    multiply: Callable[..., Any],
) -> Tensor:
    pairs = list(zip(operands, labels, strict=True))
    splits = {own[t.split_at.dim]: t.split_at for t, own in pairs if isinstance(t, SplitTensor)}
    if not splits:
        return multiply(*operands)
    if len(splits) > 1:
        raise NoSplitRule(_EAGER_ATTENTION)
    ((label, split),) = splits.items()
    if any(own.count(label) > 1 for own in labels):
        raise NoSplitRule(UNKNOWN)
    # A whole operand with a weight for each pair of positions, as in a linear layer across them.
    summed = [t for t, own in pairs if label in own and label not in output]
    if any(t.ndim > 1 and not isinstance(t, SplitTensor) for t in summed):
        raise NoSplitRule(MIXES)
    result = multiply(
        *(part_of(t, split.at(own.index(label) if label in own else -1)) for t, own in pairs)
    )
    if label in output:
        return SplitTensor.of(result, split.at(output.index(label)))
    return split.ranks.sum(result)


def _matmul(left: Tensor, right: Tensor, multiply: Callable[..., Any]) -> Tensor:
    rows: Labels = ["row"] if left.ndim > 1 else []
    columns: Labels = ["column"] if right.ndim > 1 else []
    first, second = _batch(left.ndim - 2), _batch(right.ndim - 2)
    labels = [[*first, *rows, "inner"], [*second, "inner", *columns]]
    return _product(
        (left, right), labels, [*max(first, second, key=len), *rows, *columns], multiply
    )


def _batch(count: int) -> Labels:
    """Labels that are counted from the last, as broadcasting aligns them."""
    return list(range(-max(0, count), 0))


@rule("matmul __matmul__ mm bmm mv dot")
def _plain(call: TorchCall) -> Any:
    left, right = call.tensors
    return _matmul(left, right, call.func)


@rule("__rmatmul__")
def _reflected(call: TorchCall) -> Any:
    return torch.matmul(*reversed(call.args))


@rule("addmm baddbmm")
def _with_bias(call: TorchCall) -> Any:
    bias, left, right = call.tensors
    split, ndim = call.split, left.ndim
    scales = {key: call.kwargs.get(key, 1) for key in ("alpha", "beta")}
    by_rows = isinstance(left, SplitTensor) and left.split_at == split and split.dim == ndim - 2
    if by_rows and not isinstance(right, SplitTensor):
        result = call.func(broadcast_part(bias, split, ndim), part_of(left, split), right, **scales)
        return SplitTensor.of(result, split)
    product = scales["alpha"] * torch.matmul(left, right)
    return product + scales["beta"] * bias if scales["beta"] else product


@rule("linear")
def _linear(call: TorchCall) -> Any:
    weight, bias = call.argument(1, "weight"), call.argument(2, "bias")
    if isinstance(weight, SplitTensor):
        product = torch.matmul(call.argument(0, "input"), weight.t())
        return product if bias is None else product + bias
    if call.split.dim == call.input.ndim - 1:
        raise NoSplitRule(MIXES)
    return call.result(call.on_input(), call.split)


@rule("einsum")
def _einsum(call: TorchCall) -> Any:
    equation, operands = call.args[0], call.tensors
    if not isinstance(equation, str):
        raise NoSplitRule(UNKNOWN)
    terms, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(letter for letter in terms if letter.isalpha() and terms.count(letter) == 1)
        result = "..." + "".join(once)
    pairs = list(zip(terms.split(","), operands, strict=True))
    dots = [t.ndim - len(term.replace("...", "")) for term, t in pairs]
    labels = [_labels(term, count) for (term, _), count in zip(pairs, dots, strict=True)]
    output = _labels(result, max(dots))
    return _product(operands, labels, output, lambda *parts: torch.einsum(equation, *parts))


def _labels(term: str, dots: int) -> Labels:
    before, ellipsis, after = term.partition("...")
    return [*before, *_batch(dots if ellipsis else 0), *after]

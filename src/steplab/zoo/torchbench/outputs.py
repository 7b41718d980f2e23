"""Calls a TorchBench network, and makes a loss of whatever it returns."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from steplab.core.errors import Unsupported
from steplab.train.batches import items_of
from steplab.zoo.losses import widened

LOSSES = ("squared", "mean")


def loss_of(model: nn.Module, inputs: Any, kind: str, trains: bool) -> Tensor:
    """The mean of one term for each floating-point output. A scalar is taken to be a loss."""
    if isinstance(inputs, Mapping):
        output = model(**inputs)
    else:
        output = model(*inputs) if isinstance(inputs, tuple | list) else model(inputs)
    tensors = [each for each in _tensors(output) if each.numel()]
    if not tensors:
        raise Unsupported(f"the model returns no tensor to make a loss of: {type(output).__name__}")
    floats = [each for each in tensors if each.is_floating_point()]
    if trains and not floats:
        raise Unsupported(
            "the model returns no floating-point tensor, as when it generates tokens, so it has no "
            "loss to train on; try --mode infer"
        )
    terms = [_term(widened(each), kind) for each in floats or tensors]
    return sum(terms[1:], terms[0]) / len(terms)


def _tensors(output: Any) -> list[Tensor]:
    if isinstance(output, Tensor):
        return [output]
    if isinstance(output, Distribution):
        return [output.mean]
    parts = items_of(output) or {}
    for key in ("loss", "logits"):
        if isinstance(parts.get(key), Tensor):
            return [parts[key]]
    return [tensor for part in parts.values() for tensor in _tensors(part)]


def _term(output: Tensor, kind: str) -> Tensor:
    """After a softmax or a layer norm the plain mean is constant, so it has no gradient to check.
    The distance from a target that varies along the last dimension has one."""
    if kind == "mean" or output.ndim == 0:
        return output.mean()
    width = output.shape[-1] if output.ndim > 1 else 1
    target = torch.arange(width, device=output.device).to(output.dtype).cos()
    return (output - target).square().mean()

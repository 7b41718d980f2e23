"""Runs operators on large tensors for their shapes only, so that a pass of any model is cheap.

Unlike fake tensors, the results are real CPU tensors: zeros with all strides 0. Code that reads
values, or that asks whether it is being traced, therefore runs as it does in a step.
"""

from typing import Any

import torch
from torch import Tensor

from steplab.train.batches import tensors_in
from steplab.train.parallel.sharding.torch_private import written_by
from steplab.train.torch_private import map_leaves

LARGE = 2**16


def zeros(shape: torch.Size, dtype: torch.dtype) -> Tensor:
    """They take no memory if there are many."""
    if shape.numel() > LARGE:
        return torch.zeros((), dtype=dtype, device="cpu").expand(shape)
    return torch.zeros(shape, dtype=dtype, device="cpu")


def run_cheaply(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if _is_costly(operator, args, kwargs):
        # The meta kernels of some operators, such as the grouped product, take only bf16.
        for float_dtype in (None, torch.bfloat16):
            try:
                return _on_meta(operator, args, kwargs, float_dtype)
            except Exception:  # as when the result's shape depends on values
                continue
    return operator(*args, **kwargs)


def _is_costly(operator: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if operator.is_view or torch.Tag.inplace_view in operator.tags:
        return False
    tensors = tensors_in((args, kwargs))
    if any(tensor.layout != torch.strided or tensor.is_nested for tensor in tensors):
        return False
    if any(0 in tensor.stride() for tensor in tensors_in(written_by(operator, args, kwargs))):
        return True
    return any(
        t.numel() > LARGE and (t.is_floating_point() or not any(t.stride())) for t in tensors
    )


def _on_meta(operator: Any, args: Any, kwargs: Any, float_dtype: torch.dtype | None) -> Any:
    given: dict[Tensor, Tensor] = {}
    floats = [t.dtype for t in tensors_in((args, kwargs)) if t.is_floating_point()]

    def to_meta(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return torch.device("meta") if isinstance(value, torch.device) else value
        dtype = float_dtype if float_dtype and value.is_floating_point() else value.dtype
        given[meta := torch.empty(value.shape, dtype=dtype, device="meta")] = value
        return meta

    def from_meta(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value in given:
            return given[value]
        return zeros(value.shape, floats[0] if value.dtype == float_dtype else value.dtype)

    return map_leaves(
        from_meta, operator(*map_leaves(to_meta, args), **map_leaves(to_meta, kwargs))
    )

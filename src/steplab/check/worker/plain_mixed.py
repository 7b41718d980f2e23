"""mixed-bf16 and fp8 for the plain loop, written without the Trainer's casts and without torchao.

The plain loop's weights are simply in bf16, and it sums their gradients in fp32 itself. Only the
choice of the float8 layers is the Trainer's, since that choice defines the precision.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from steplab.train.batches import map_tensors
from steplab.train.float8_layers import choose_float8_layers, is_conv1d

_E4M3, _E5M2 = torch.float8_e4m3fn, torch.float8_e5m2


def compute_in(model: nn.Module, dtype: torch.dtype, recipe: str | None) -> None:
    """Casts the weights and leaves the buffers. `recipe` is that of the float8 layers, if any."""
    for name in choose_float8_layers(model).names if recipe else ():
        layer = model.get_submodule(name)
        layer.forward = partial(_float8_forward, layer, recipe == "rowwise")
    for module in model.modules():
        weights = [w for w in module.parameters(recurse=False) if w.is_floating_point()]
        if getattr(module, "running_var", None) is not None:
            continue  # its kernel needs weights in the dtype of its statistics
        for weight in weights:
            weight.data = weight.data.to(dtype)
        stock = type(module).forward.__module__.startswith("torch.nn.") or is_conv1d(module)
        if weights and stock:
            module.register_forward_pre_hook(partial(_cast_inputs, dtype), with_kwargs=True)


def _cast_inputs(dtype: torch.dtype, module: nn.Module, *call: Any) -> Any:
    return map_tensors(lambda t: t.to(dtype) if t.dtype == torch.float32 else t, call)


def _float8_forward(layer: Any, rowwise: bool, *args: Tensor, **kwargs: Tensor) -> Tensor:
    [input] = *args, *kwargs.values()
    weight = layer.weight.t() if is_conv1d(layer) else layer.weight
    rows = _PlainFloat8Product.apply(input.reshape(-1, input.shape[-1]), weight, rowwise)
    output = rows.view(*input.shape[:-1], len(weight))
    return output if layer.bias is None else output + layer.bias


class _PlainFloat8Product(torch.autograd.Function):
    """`input @ weight.T`. Each of its three products rounds both of its operands to float8."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, rowwise: bool) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.rowwise = rowwise
        return _product(input, weight, _E4M3, rowwise)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        input, weight = ctx.saved_tensors
        # With one scale for a whole gradient, the format needs more range.
        dtype = _E4M3 if ctx.rowwise else _E5M2
        of_input = _product(grad, weight.t(), dtype, ctx.rowwise)
        return of_input, _product(grad.t(), input.t(), dtype, ctx.rowwise), None


def _product(left: Tensor, right: Tensor, left_dtype: torch.dtype, rowwise: bool) -> Tensor:
    exact = _rounded(left, left_dtype, rowwise) @ _rounded(right, _E4M3, rowwise).t()
    return exact.to(left.dtype)


def _rounded(matrix: Tensor, dtype: torch.dtype, rowwise: bool) -> Tensor:
    """Scales the largest value of the matrix, or of each row, to the format's, and rounds."""
    values, limit = matrix.float(), torch.finfo(dtype).max
    if not values.numel():
        return values
    largest = values.abs().amax(1, keepdim=True) if rowwise else values.abs().max()
    scale = limit / largest.clamp(min=1e-12)
    scale = scale.log2().floor().exp2() if rowwise else scale
    return (values * scale).clamp(-limit, limit).to(dtype).float() / scale

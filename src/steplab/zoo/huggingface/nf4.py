"""Frozen linear layers whose weights are stored in torchao's 4-bit NormalFloat format (QLoRA).

All parts of torchao's `NF4Tensor` are packed into one `uint8` parameter. No cast of the model then
changes a weight, and pipelines, FSDP and checkpoints need not know a tensor subclass.
"""

import io
import logging
import math
import warnings
from contextlib import redirect_stderr
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from steplab.core.errors import Unsupported
from steplab.train.parallel.layout import per_token

_BLOCK, _SCALER_BLOCK, _LEVELS = 64, 256, 16


def load_quantizer() -> Any:
    """torchao's `to_nf4`. Its import complains about kernels that are not needed here."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            import torchao.dtypes
            import torchao.quantization
    except ImportError:
        raise Unsupported(
            "quantize=nf4 needs steplab's torchao extra; "
            'in a clone of steplab, run: pip install ".[torchao]"'
        ) from None
    finally:
        logging.disable(disabled)
    return getattr(torchao.quantization, "to_nf4", None) or torchao.dtypes.to_nf4


def quantize_frozen(model: Any) -> None:
    """Replaces the frozen linear layers, except the head and those that share their weight."""
    named = model.named_parameters(remove_duplicate=False)
    uses = [id(weight) for _, weight in named]
    body = set(model.base_model.modules()) - {model.get_output_embeddings()}
    places = [
        (owner, name)
        for owner in model.modules()
        for name, layer in owner.named_children()
        if type(layer) in (nn.Linear, Conv1D) and layer in body
        if not layer.weight.requires_grad and uses.count(id(layer.weight)) == 1
    ]
    if not places:
        raise Unsupported(f"{type(model).__name__} has no frozen linear layer to quantize")
    del body  # so that each layer is freed as soon as it is replaced
    for owner, name in places:
        setattr(owner, name, NF4Linear(getattr(owner, name)))


class NF4Shape(NamedTuple):
    """The weight's size. It is padded to whole blocks, each of which has one 8-bit scaler."""

    rows: int
    columns: int
    blocks: int
    scaler_block: int
    """The number of scalers that share one fp32 factor."""


class NF4Linear(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        self._transposed = isinstance(layer, Conv1D)
        weight = layer.weight.detach().T if self._transposed else layer.weight.detach()
        self.out_features, self.in_features = weight.shape
        blocks = -(-weight.numel() // _BLOCK)
        self._shape = NF4Shape(
            self.out_features, self.in_features, blocks, math.gcd(blocks, _SCALER_BLOCK)
        )
        self.weight_nf4 = nn.Parameter(_pack(weight, self._shape), requires_grad=False)
        vars(self.weight_nf4)["steplab_count"] = weight.numel()
        self.bias = layer.bias
        self.register_buffer("_like_weight", torch.zeros(()), persistent=False)

    @property
    def weight(self) -> Tensor:
        """For a model that reads the weight instead of calling the layer."""
        weight = _unpack(self.weight_nf4, self._shape).to(self.get_buffer("_like_weight").dtype)
        return weight.T if self._transposed else weight

    def forward(self, inputs: Tensor) -> Tensor:
        return _linear(inputs, self.weight_nf4, self.bias, *self._shape)


def _pack(weight: Tensor, shape: NF4Shape) -> Tensor:
    padded = F.pad(weight.flatten(), (0, shape.blocks * _BLOCK - weight.numel()))
    nf4 = load_quantizer()(padded, _BLOCK, shape.scaler_block)
    floats = torch.cat([nf4.nf4, nf4.scaler_mean.view(1), nf4.quantization_factor])
    parts = (floats, nf4.quantized_scalers, nf4.quantized_data)
    return torch.cat([part.view(torch.uint8) for part in parts])


def _unpack(packed: Tensor, shape: NF4Shape) -> Tensor:
    """The same fp32 values as `NF4Tensor.get_original_weight`, in a form that compiles."""
    groups = shape.blocks // shape.scaler_block
    sizes = [4 * (_LEVELS + 1 + groups), shape.blocks, shape.blocks * _BLOCK // 2]
    floats, scalers, pairs = packed.split(sizes)
    floats = floats.contiguous().view(torch.float32)  # a placeholder has stride 0
    levels, mean, factors = floats.split([_LEVELS, 1, groups])
    scales = (scalers.view(torch.int8).view(groups, -1) / factors[:, None]).view(-1, 1) + mean
    codes = torch.stack([pairs >> 4, pairs & 15], dim=-1).flatten().int()
    values = levels.index_select(0, codes).view(-1, _BLOCK) * scales
    return values.flatten()[: shape.rows * shape.columns].view(shape.rows, shape.columns)


@per_token
def _linear(inputs: Tensor, packed: Tensor, bias: Tensor | None, *shape: int) -> Tensor:
    return _NF4Product.apply(inputs, packed, bias, NF4Shape(*shape))


class _NF4Product(torch.autograd.Function):
    """Saves the packed weight for the backward pass, which unpacks it again."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, packed: Tensor, bias: Tensor | None, shape: NF4Shape
    ) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.shape = shape
        return F.linear(inputs, _unpack(packed, shape).to(inputs.dtype), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (packed,), needed = ctx.saved_tensors, ctx.needs_input_grad
        of_inputs = grad @ _unpack(packed, ctx.shape).to(grad.dtype) if needed[0] else None
        of_bias = grad.reshape(-1, grad.shape[-1]).sum(dim=0) if needed[2] else None
        return of_inputs, None, of_bias, None

"""`nn.MultiheadAttention` on one rank's heads. torch's own function needs square projections."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steplab.train import float8
from steplab.train.tp.collectives import TensorRanks
from steplab.train.tp.edits import with_own_rng


def attend_with_own_heads(
    module: Any,
    weights: dict[str, Tensor],
    ranks: TensorRanks,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> Tensor:
    """The input of the output projection. After `ranks` come the arguments of `forward`."""
    swapped = query.dim() == 3 and not module.batch_first
    q, k, v = (
        (each.transpose(0, 1) if swapped else each)
        .unflatten(-1, (-1, module.head_dim))
        .transpose(-3, -2)
        for each in _projected(module, weights, query, key, value)
    )
    is_causal = is_causal and key_padding_mask is None and not need_weights
    mask = None if is_causal else _mask(attn_mask, key_padding_mask, q, ranks)
    rate = module.dropout if module.training else 0.0
    attend = partial(F.scaled_dot_product_attention, q, k, v, mask, rate, is_causal)
    heads = with_own_rng(ranks.rank, q.device, attend) if rate else attend()
    merged = heads.transpose(-3, -2).flatten(-2)
    return merged.transpose(0, 1) if swapped else merged


def _projected(module: Any, weights: dict[str, Tensor], *inputs: Tensor) -> list[Tensor]:
    fused, bias = weights.get("in_proj_weight"), weights.get("in_proj_bias")
    if fused is not None and inputs[0] is inputs[1] and inputs[1] is inputs[2]:
        return list(float8.linear(module, inputs[0], fused, bias).chunk(3, dim=-1))
    matrices = (
        [weights[f"{part}_proj_weight"] for part in "qkv"] if fused is None else fused.chunk(3)
    )
    biases = [None] * 3 if bias is None else bias.chunk(3)
    return [float8.linear(module, *each) for each in zip(inputs, matrices, biases, strict=True)]


def _mask(
    pairs: Tensor | None, padding: Tensor | None, query: Tensor, ranks: TensorRanks
) -> Tensor | None:
    masks = []
    if pairs is not None:
        if pairs.dim() == 3:
            by_head = pairs.unflatten(0, (*query.shape[:-3], ranks.size, -1))
            pairs = by_head.select(-4, ranks.rank)
        masks.append(_additive(pairs, query.dtype))
    if padding is not None:
        masks.append(_additive(padding, query.dtype)[..., None, None, :])
    return sum(masks[1:], masks[0]) if masks else None


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)

"""The fraction of query-key pairs that an attention mask keeps."""

from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from steplab.train.flops.calls import WHOLE

MASKED = -9000.0
"""Models mask with -inf, their format's lowest number or -10,000, which bf16 rounds to -9,984."""
_PAIRS_AT_ONCE = 2**24


def kept_by(mask: Tensor) -> Tensor:
    """The kept positions as booleans. Dimensions that were only expanded get size 1."""
    for dim, stride in enumerate(mask.stride()):
        if stride == 0 and mask.shape[dim] > 1:
            mask = mask.narrow(dim, 0, 1)
    return mask.clone() if mask.dtype == torch.bool else mask > MASKED


def share_of(kept: Tensor) -> Fraction:
    return Fraction(int(kept.count_nonzero()), kept.numel()) if kept.numel() else WHOLE


def both(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    """Combines two masks. If their shapes do not broadcast, returns the stricter one."""
    if one is None or other is None:
        return other if one is None else one
    sizes = zip(reversed(one.shape), reversed(other.shape), strict=False)
    if one.device == other.device and all(a == b or 1 in (a, b) for a, b in sizes):
        return one & other
    return min(one, other, key=share_of)


def causal_share(queries: int, keys: int, window: int | None = None) -> Fraction:
    """Query i sees the keys up to i, and of those the last `window`."""
    reach = min(queries, keys, window or keys)
    return Fraction(reach * (reach + 1) // 2 + (queries - reach) * reach, queries * keys or 1)


def band_pairs(queries: int, keys: int, left: int | None, right: int | None) -> int:
    """Counts pairs in flash attention's window, where the last query aligns with the last key.

    A side that is None has no limit.
    """
    at = torch.arange(queries) + keys - queries
    low = (at - (keys + queries if left is None else left)).clamp(min=0)
    high = (at + (keys + queries if right is None else right)).clamp(max=keys - 1)
    return int((high - low + 1).clamp(min=0).sum())


def flex_share(mask_mod: Any, query: Tensor, keys: int) -> Fraction:
    """Evaluates the mask a few rows at a time, since a flex mask may be too large for memory."""
    from torch.nn.attention.flex_attention import create_mask

    batch, heads, queries, _ = query.shape
    rows, kept = max(1, _PAIRS_AT_ONCE // (batch * heads * keys)), 0
    for start in range(0, queries, rows):

        def moved(b: Tensor, h: Tensor, q: Tensor, k: Tensor, start: int = start) -> Tensor:
            return mask_mod(b, h, q + start, k)

        mask = create_mask(moved, batch, heads, min(rows, queries - start), keys, query.device)
        kept += int(mask.count_nonzero())
    return Fraction(kept, batch * heads * queries * keys)


def declared_share(layer: nn.Module | None, queries: int, keys: int) -> Fraction | None:
    """The kept fraction according to a transformers attention layer's attributes, if they tell."""
    if getattr(layer, "is_causal", None) is not True or queries != keys:
        return None
    config, index = getattr(layer, "config", None), getattr(layer, "layer_idx", None)
    kinds = getattr(config, "layer_types", None)
    kind = kinds[index] if kinds and index is not None and index < len(kinds) else None
    if kind == "chunked_attention" and (size := getattr(config, "attention_chunk_size", None)):
        whole, rest = divmod(queries, size)
        return Fraction(whole * size * (size + 1) + rest * (rest + 1), 2 * queries * keys)
    if kind == "full_attention":
        return causal_share(queries, keys)
    usual = getattr(config, "sliding_window", None)
    window = usual if kind == "sliding_attention" else getattr(layer, "sliding_window", usual)
    is_known = kind in (None, "sliding_attention") and isinstance(window, int | None)
    return causal_share(queries, keys, window) if is_known else None

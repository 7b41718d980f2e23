"""Finds the fraction of attention's FLOPs that its mask keeps, whether it is fused or not.

Unfused attention is a batched product, masks, a softmax and a second product. The scores are
tracked through these. At the second product, the masked fraction is subtracted from both products.
"""

from dataclasses import dataclass, replace
from fractions import Fraction
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from steplab.train.flops import masks, torch_private
from steplab.train.flops.calls import (
    BATCHED,
    WHOLE,
    CountedCall,
    Known,
    StorageMarks,
    first,
    is_plain,
    keeps_positions,
)
from steplab.train.flops.formulas import FUSED_ATTENTION

_SOFTMAXES = ("aten::_softmax", "aten::_safe_softmax")
_SUMS = ("aten::add", "aten::add_")
_FILLS = ("aten::masked_fill", "aten::masked_fill_")
_WINDOWED = ("aten::_flash_attention_forward", "torch_attn::_varlen_attn")


@dataclass(frozen=True)
class _Scores:
    """Attention scores or their softmax. If `products` is empty, a mask made from booleans."""

    products: tuple[CountedCall, ...] = ()
    kept: Tensor | None = None
    unread: bool = False
    """Whether a mask was applied whose values are unknown, as in a recording on fake tensors."""
    normalised: bool = False

    def merged(self, other: "_Scores") -> "_Scores":
        return _Scores(
            # DeBERTa sums three products.
            tuple(dict.fromkeys((*self.products, *other.products)))[-3:],
            masks.both(self.kept, other.kept),
            self.unread or other.unread,
            self.normalised or other.normalised,
        )


class AttentionFlops:
    def __init__(self, known: Known) -> None:
        self._known = known
        self._marks: StorageMarks[_Scores] = StorageMarks()
        self.layer: nn.Module | None = None
        """The running module. Its attributes describe the mask when the mask's values are unknown.
        """
        self.guessed = False
        """Whether some mask was unknown, so that the count may be too high."""

    def see(self, func: Any, args: Any, kwargs: Any, result: Any, call: CountedCall | None) -> None:
        name = torch_private.name_of(func)
        if call is None:
            self._follow(func, name, args, result)
        elif name in FUSED_ATTENTION:
            call.share = self._fused(torch_private.by_name(func, args, kwargs))
        elif name in BATCHED:
            self._product(args, result, call)
        elif name in _WINDOWED:
            call.share = _windowed(torch_private.by_name(func, args, kwargs))
        elif name == "flex_attention":
            mask_mod = torch_private.flex_mask(args[4])
            call.share = masks.flex_share(mask_mod, args[0], args[1].shape[-2])

    def _fused(self, a: dict[str, Any]) -> Fraction:
        queries, keys = a["query"].shape[-2], a["key"].shape[-2]
        scores = self._mask(a.get("attn_mask", a.get("attn_bias")))
        if not a.get("is_causal"):
            return self._share(scores, queries, keys)
        if scores.kept is None:
            return min(self._share(scores, queries, keys), masks.causal_share(queries, keys))
        causal = scores.kept.new_ones(queries, keys).tril()
        return self._share(scores.merged(_Scores(kept=causal)), queries, keys)

    def _product(self, args: Any, result: Tensor, call: CountedCall) -> None:
        *bias, left, _ = args[: 3 if len(args) > 2 and isinstance(args[2], Tensor) else 2]
        scores = self._marks.get(left)
        if scores and scores.normalised:
            share = self._share(scores, *left.shape[-2:])
            for each in (*scores.products, call):
                each.share = min(each.share, share)
        else:
            masked = self._mask(bias[0]) if bias else _Scores()
            self._marks.put(result, replace(masked, products=(call,)))

    def _follow(self, func: Any, name: str, args: Any, result: Any) -> None:
        if name in _SOFTMAXES:
            if (scores := self._marks.get(args[0])) and scores.products:
                self._marks.put(result, replace(scores, normalised=True))
        elif keeps_positions(func) and is_plain(first(result)):
            parts = self._marks.among(args) if self._marks else []
            if name in _SUMS and any(part.products for part in parts):
                parts = [self._mask(each) for each in args[:2]]
            elif selected := self._selection(name, args):
                parts.append(selected)
            if parts:
                merged = parts[0]
                for part in parts[1:]:
                    merged = merged.merged(part)
                self._marks.put(result, merged)

    def _mask(self, mask: Any) -> _Scores:
        """The effect of adding this mask or bias to attention scores."""
        if not is_plain(mask) or not mask.ndim:
            return _Scores()
        marked = self._marks.get(mask)
        if marked and (marked.products or not self._known(mask)):
            return marked
        if not self._known(mask):
            return _Scores(unread=True)
        kept = masks.kept_by(mask)
        return _Scores(kept=None if kept.all() else kept)

    def _selection(self, name: str, args: Any) -> _Scores | None:
        """Recognises a `masked_fill` or `where` that masks positions with a very low number."""
        if name in _FILLS:
            condition, where_true, where_false = args[1], args[2], None
        elif name == "aten::where" and len(args) == 3:
            condition, where_true, where_false = args
        else:
            return None
        keeps_true = self._is_masking(where_false)
        if not (keeps_true or self._is_masking(where_true)) or not is_plain(condition):
            return None
        if not self._known(condition):
            return _Scores(unread=True)
        kept = masks.kept_by(condition)
        return _Scores(kept=kept if keeps_true else ~kept)

    def _is_masking(self, value: Any) -> bool:
        if is_plain(value) and value.numel() == 1 and self._known(value):
            value = value.item()
        return isinstance(value, int | float) and value <= masks.MASKED

    def _share(self, scores: _Scores, queries: int, keys: int) -> Fraction:
        share = WHOLE if scores.kept is None else masks.share_of(scores.kept)
        if not scores.unread:
            return share
        declared = masks.declared_share(self.layer, queries, keys)
        self.guessed = self.guessed or declared is None
        return min(share, declared or WHOLE)


def _windowed(a: dict[str, Any]) -> Fraction:
    """The kept fraction for flash attention's operator, with its window and variable lengths."""
    window = a.get("window_size") or (a.get("window_size_left"), a.get("window_size_right"))
    left, right = (None if side is None or side < 0 else side for side in window)
    sizes = [
        _lengths(a[tensor], a.get(f"cum_seq_{side}", a.get(f"cu_seq_{side}")))
        for tensor, side in (("query", "q"), ("key", "k"))
    ]
    pairs = list(zip(*sizes, strict=True))
    kept = sum(masks.band_pairs(q, k, left, 0 if a.get("is_causal") else right) for q, k in pairs)
    return Fraction(kept, sum(q * k for q, k in pairs) or 1)


def _lengths(tensor: Tensor, ends: Tensor | None) -> list[int]:
    if ends is None:
        return [tensor.shape[1]]
    return [end - start for start, end in pairwise(ends.to(torch.int64).tolist())]

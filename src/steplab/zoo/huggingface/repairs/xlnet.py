"""Lets XLNet's two streams run in dtypes other than fp32."""

from typing import Any

from torch import Tensor, nn
from transformers.models.xlnet import modeling_xlnet as stock


class XLNetRelativeAttention(stock.XLNetRelativeAttention):
    """transformers casts the positions `r`, which are always fp32, only for a single stream."""

    def forward(
        self, h: Tensor, g: Any, mask_h: Any, mask_g: Any, r: Tensor, *args: Any, **options: Any
    ) -> Any:
        return super().forward(h, g, mask_h, mask_g, r.to(self.r.dtype), *args, **options)


def repair(model: nn.Module) -> None:
    """Changes the model's attention in place."""
    for module in model.modules():
        if type(module) is stock.XLNetRelativeAttention:
            module.__class__ = XLNetRelativeAttention

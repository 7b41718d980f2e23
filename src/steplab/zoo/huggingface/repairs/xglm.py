"""Lets XGLM run in fp64."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.xglm import modeling_xglm as stock


class XGLMAttention(stock.XGLMAttention):
    """The stock class puts fp64's lowest number in a default-dtype tensor, where it overflows."""

    def forward(self, hidden_states: Tensor, *args: Any, **options: Any) -> Any:
        if hidden_states.dtype != torch.float64:
            return super().forward(hidden_states, *args, **options)
        usual = torch.get_default_dtype()
        torch.set_default_dtype(torch.float64)
        try:
            return super().forward(hidden_states, *args, **options)
        finally:
            torch.set_default_dtype(usual)


def repair(model: nn.Module) -> None:
    """Changes the model's attention in place."""
    for module in model.modules():
        if type(module) is stock.XGLMAttention:
            module.__class__ = XGLMAttention

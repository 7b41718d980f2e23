"""Losses shared by the zoo. They have fixed shapes and never read a value back to the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE = -100
"""The label of a position that takes no part in the loss."""


def widened(values: Tensor) -> Tensor:
    """Casts to at least fp32, since a sum over many tokens overflows fp16. fp64 stays fp64."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def class_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean cross-entropy, with the classes along dimension 1."""
    return F.cross_entropy(widened(logits), labels)


def token_loss(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The summed cross-entropy of the labelled positions, and their count."""
    total = F.cross_entropy(
        widened(logits).flatten(0, -2), labels.flatten(), ignore_index=IGNORE, reduction="sum"
    )
    return total, (labels != IGNORE).sum()

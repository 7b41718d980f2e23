"""Guesses for values that are only known when the model really runs."""

from typing import Any

import torch
from torch import Tensor

from steplab.predict.recording.memory import KnownValues, StorageRecord

CHOICES = {"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "multinomial"}
"""Operators that choose positions. On random scores they choose evenly, as a router should."""

_USUALLY_TRUE = {"all", "_is_all_true"}

READ = "the model reads a value that was not computed, so steplab assumed a typical one"
SIZED = "a tensor's size depends on values that were not computed, so steplab assumed the largest"
CHOSEN = "the step depends on the model's choices (such as topk), which steplab assumed to be even"
RANDOM = "the step depends on random numbers, and steplab recorded only one draw of them"
NOTES = {KnownValues.UNKNOWN: READ, KnownValues.GUESSED: CHOSEN, KnownValues.RANDOM: RANDOM}
"""The note that a prediction gets when the model reads such values."""


def scalar(tensor: Tensor, storage: StorageRecord) -> Any:
    """Assumes that a model's checks pass: `all()` is true, and other flags, like `any()`, are
    false."""
    if tensor.dtype == torch.bool:
        return storage.created_by in _USUALLY_TRUE
    return 1.0 if tensor.is_floating_point() or tensor.is_complex() else 1


def scores(tensor: Tensor) -> Tensor:
    """Random values for a choice to be made from."""
    return torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor.dtype)


def placeholder(tensor: Tensor, selects: bool) -> Tensor:
    """Values that every operator accepts: indices are 0, and masks select everything."""
    if tensor.is_floating_point():
        return scores(tensor).add_(1 / 64)
    fill = selects or tensor.dtype in (torch.bool, torch.uint8)
    return torch.full(tensor.shape, int(fill), dtype=tensor.dtype)

"""Stand-ins for values that only running the model would give."""

from typing import Any

import torch
from torch import Tensor

from steplab.predict.recording.memory import KnownValues, StorageRecord

CHOICES = {"topk", "sort", "argmax", "argmin", "max", "min", "kthvalue", "multinomial"}
"""Operators that choose positions. On random scores they choose evenly, as a router should."""

_USUALLY_TRUE = {"all", "_is_all_true"}

READ = "the model reads a value that only running it would give, and a usual one was assumed"
SIZED = "a size depends on values that were not computed, and the largest was assumed"
CHOSEN = "the step depends on choices that the model makes, and even ones were assumed"
DRAWN = "the model reads random numbers, and one draw of them was recorded"
NOTES = {KnownValues.UNKNOWN: READ, KnownValues.GUESSED: CHOSEN, KnownValues.DRAWN: DRAWN}
"""For reading such values."""


def scalar(tensor: Tensor, block: StorageRecord) -> Any:
    """Checks are taken to pass: all is well, and nothing is wrong."""
    if tensor.dtype == torch.bool:
        return block.maker in _USUALLY_TRUE
    return 1.0 if tensor.is_floating_point() or tensor.is_complex() else 1


def scores(tensor: Tensor) -> Tensor:
    """Random values for a choice to be made from."""
    return torch.rand(tensor.shape, generator=torch.Generator().manual_seed(0)).to(tensor.dtype)


def stand_in(tensor: Tensor, selects: bool) -> Tensor:
    """Values that any operator takes: indices are 0, and masks select everything."""
    if tensor.is_floating_point():
        return scores(tensor).add_(1 / 64)
    fill = selects or tensor.dtype in (torch.bool, torch.uint8)
    return torch.full(tensor.shape, int(fill), dtype=tensor.dtype)

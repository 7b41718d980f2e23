"""A counted operator call, and marks that track a tensor from one operator to the next."""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from functools import cache
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from steplab.train.flops.torch_private import name_of

Known = Callable[[Tensor], bool]
"""Tells whether a tensor holds real values. In a recording, most tensors are fake."""
WHOLE, NONE = Fraction(1), Fraction(0)
BATCHED = ("aten::bmm", "aten::baddbmm")

_Mark = TypeVar("_Mark")
_KEEP_POSITIONS = {
    f"aten::{name}"
    for name in (
        *("_to_copy", "clone", "copy_", "cat", "constant_pad_nd", "native_dropout"),
        *("masked_fill", "masked_fill_", "where", "gelu", "silu"),
    )
}


@dataclass(eq=False, slots=True)
class CountedCall:
    flops: int
    share: Fraction = WHOLE
    """The useful fraction of `flops`. Later operators may lower it."""
    forward: "CountedCall | None" = None
    """For a call in the backward pass, the forward call whose useful fraction it takes."""
    copies: int = 1
    """The number of ranks that compute this same call."""

    @property
    def useful(self) -> Fraction:
        origin = self.forward or self
        return self.flops * origin.share / origin.copies


class StorageMarks(Generic[_Mark]):
    """Attaches data to storages, so views share their base's mark and no tensor is kept alive."""

    def __init__(self) -> None:
        self._marks: WeakKeyDictionary[torch.UntypedStorage, _Mark] = WeakKeyDictionary()

    def __bool__(self) -> bool:
        return bool(self._marks)

    def get(self, tensor: Any) -> _Mark | None:
        return self._marks.get(tensor.untyped_storage()) if is_plain(tensor) else None

    def put(self, result: Any, mark: _Mark) -> None:
        if is_plain(tensor := first(result)):
            self._marks[tensor.untyped_storage()] = mark

    def among(self, args: Any) -> list[_Mark]:
        flat = args[0] if args and isinstance(args[0], list | tuple) else args
        return [mark for each in flat if (mark := self.get(each)) is not None]


def is_plain(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and value.layout is torch.strided


def first(result: Any) -> Any:
    return result[0] if isinstance(result, list | tuple) and result else result


@cache
def keeps_positions(func: Any) -> bool:
    """Whether each element of the result comes from the same position in the arguments."""
    pointwise = torch.Tag.pointwise in getattr(func, "tags", ())
    return pointwise or name_of(func) in _KEEP_POSITIONS

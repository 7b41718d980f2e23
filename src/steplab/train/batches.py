"""Batches: any nesting of tensors, walked without changing the types of its containers."""

import copy
import dataclasses
import statistics
import warnings
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from steplab.spec.errors import InputError


def map_tensors(function: Callable[[Tensor], Any], batch: Any, *, fresh: bool = False) -> Any:
    """Applies `function` to each tensor. Containers in which nothing changed are returned as they
    are, unless `fresh` asks for copies."""
    return map_leaves(function, batch, torch.is_tensor, fresh)


def map_leaves(
    function: Callable[[Any], Any], batch: Any, wanted: Callable[[Any], bool], fresh: bool = False
) -> Any:
    if wanted(batch):
        return function(batch)
    old = items_of(batch)
    if old is None or isinstance(batch, torch.Size):
        return batch
    new = {key: map_leaves(function, value, wanted, fresh) for key, value in old.items()}
    if not fresh and all(new[key] is value for key, value in old.items()):
        return batch
    return _rebuild(batch, new)


def tensors_in(batch: Any) -> list[Tensor]:
    """The batch's tensors, in the order that `map_tensors` visits them."""
    if isinstance(batch, Tensor):
        return [batch]
    return [tensor for value in (items_of(batch) or {}).values() for tensor in tensors_in(value)]


def shapes_of(batch: Any) -> tuple[Any, ...]:
    return tuple(tensor.shape for tensor in tensors_in(batch))


def rows_of(batch: Any) -> int | None:
    """The length that most of the batch's tensors have."""
    lengths = [len(tensor) for tensor in tensors_in(batch) if tensor.dim()]
    return statistics.mode(lengths) if lengths else None


def ignores_size(make: Callable[[int], Any], size: int, made: Any) -> bool:
    """Whether `make`, which gave `made` for `size`, gives that many samples for any size."""
    return rows_of(made) not in (size, None) and shapes_of(make(size + 1)) == shapes_of(made)


def items_of(batch: Any) -> dict[Any, Any] | None:
    """What a container holds, by key. None for anything else."""
    if isinstance(batch, (tuple, list)):
        return dict(enumerate(batch))
    if isinstance(batch, Mapping):
        return dict(batch.items())
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        return {field.name: getattr(batch, field.name, None) for field in dataclasses.fields(batch)}
    return None


def _rebuild(batch: Any, items: dict[Any, Any]) -> Any:
    kind: Any = type(batch)
    if isinstance(batch, tuple):
        return kind._make(items.values()) if hasattr(kind, "_make") else kind(items.values())
    if isinstance(batch, Mapping) and not isinstance(batch, (dict, UserDict)):
        # A copy of an unknown mapping might share its storage with the original.
        return kind(items)
    clone = copy.copy(batch)
    for key, value in items.items():
        if isinstance(clone, (list, dict, UserDict)):
            clone[key] = value
        else:
            object.__setattr__(clone, key, value)  # a dataclass may be frozen
    return clone


def split(batch: Any, size: int, count: int) -> list[Any]:
    """Cuts `size × count` samples into `count` micro-batches, as views along dimension 0."""
    if count == 1:
        return [batch]
    shapes = [tuple(tensor.shape) for tensor in tensors_in(batch) if tensor.ndim]
    wrong = [shape for shape in shapes if shape[0] != size * count]
    if wrong or not shapes:
        found = f"a tensor of shape {wrong[0]}" if wrong else "no tensor to split"
        raise InputError(
            f"a step takes batch {size} × accum {count} = {size * count} samples along dimension "
            f"0, but the batch has {found}; if it cannot be split so, pass micro_batches=[...]"
        )
    total = size * count
    map_leaves(_warn_of_numbers, batch, lambda leaf: _is_row_of(leaf, total, (int, float)))
    return [_rows(batch, start, size, total) for start in range(0, total, size)]


def _rows(batch: Any, start: int, size: int, total: int) -> Any:
    """A DataLoader lists the samples' strings, so such a list is cut like a tensor."""

    def by_sample(leaf: Any) -> bool:
        return leaf.ndim > 0 if isinstance(leaf, Tensor) else _is_row_of(leaf, total, (str,))

    return map_leaves(lambda leaf: leaf[start : start + size], batch, by_sample, fresh=True)


def _is_row_of(leaf: Any, length: int, kinds: tuple[type, ...]) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.shape[:1] == (length,) and (leaf.dtype.kind == "U") == (str in kinds)
    plain = type(leaf) in (list, tuple) and len(leaf) == length
    return plain and all(isinstance(item, kinds) for item in leaf)


def _warn_of_numbers(numbers: Any) -> Any:
    """They may be the samples' lengths, or a shape that is that long by chance."""
    warnings.warn(
        f"the batch's {type(numbers).__name__} of {len(numbers)} numbers goes whole to every "
        "micro-batch; if it has one for each sample, make it a tensor",
        stacklevel=1,
    )
    return numbers


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where and in what form the model wants its inputs."""

    device: torch.device
    dtype: torch.dtype | None
    """What floating tensors are cast to; None leaves them."""
    channels_last: bool

    def __call__(self, batch: Any) -> Any:
        if not isinstance(batch, Tensor) and _moves_itself(batch):
            return batch.to(self.device)
        return map_tensors(self._tensor, batch)

    def _tensor(self, tensor: Tensor) -> Tensor:
        if tensor.device != self.device:
            # A copy to the host must be complete before it is read.
            tensor = tensor.to(self.device, non_blocking=self.device.type != "cpu")
        if self.dtype and tensor.dtype != self.dtype and tensor.is_floating_point():
            tensor = tensor.to(self.dtype)
        if self.channels_last and tensor.ndim == 4 and tensor.layout == torch.strided:
            tensor = tensor.contiguous(memory_format=torch.channels_last)
        return tensor


def _moves_itself(batch: Any) -> bool:
    """Graph batches and packed sequences know which of their tensors belong on the device."""
    if isinstance(batch, torch.nn.utils.rnn.PackedSequence):
        return True
    return hasattr(batch, "to") and items_of(batch) is None

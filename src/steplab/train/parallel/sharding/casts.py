"""Keeps autocast's 16-bit copies of a block's weights from outliving the block.

Autograd saves each copy for the backward pass, so together they would be the whole model. Here it
saves how the copy was made instead. The backward pass makes it again from the weight, which FSDP
has gathered into the same memory by then, and so gets the same values.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from steplab.train.parallel.sharding.torch_private import (
    CAST,
    current_pack_hook,
    dtensor_values,
    storage_id,
)
from steplab.train.torch_private import OperatorMode, version

_Saved = Callable[[], Tensor]


@contextmanager
def casts_not_saved(weights: Iterable[Tensor]) -> Iterator[None]:
    """The context for a block's forward pass."""
    outer = current_pack_hook()
    if outer and not isinstance(getattr(outer, "__self__", None), _CastWatcher):
        yield  # a checkpoint or an offload already decides what is saved
        return
    watcher = _CastWatcher(weights)
    try:
        with watcher, torch.autograd.graph.saved_tensors_hooks(watcher.pack, lambda saved: saved()):
            yield
    finally:
        watcher.casts.clear()


class _CastWatcher(OperatorMode):
    supports_higher_order_operators = True

    def __init__(self, weights: Iterable[Tensor]) -> None:
        super().__init__()
        self._weights = {storage_id(dtensor_values(weight)) for weight in weights} - {None}
        self.casts: dict[int | None, tuple[Tensor, Tensor]] = {}
        """Each cast and its source, by the cast's memory."""

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Lets the block call code that it has compiled itself, as FlexAttention does."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DTensor in types:
            return NotImplemented  # it comes back with the local tensors
        result = func(*args, **(kwargs or {}))
        is_cast = func is CAST and result.device == args[0].device
        if is_cast and storage_id(args[0]) in self._weights:
            self.casts[storage_id(result)] = result, args[0]
        return result

    def pack(self, tensor: Tensor) -> _Saved:
        values = dtensor_values(tensor)
        cast, source = self.casts.get(storage_id(values), (None, None))
        if cast is None or source is None or version(tensor) or values.dtype != cast.dtype:
            return partial(_unchanged, tensor.detach(), version(tensor))
        view = values.shape, values.stride(), values.storage_offset()
        remake = partial(_cast_again, source, cast.dtype, cast.stride(), view)
        if not isinstance(tensor, DTensor):
            return remake
        mesh, placements = tensor.device_mesh, tensor.placements
        shape, stride = tensor.shape, tensor.stride()
        return lambda: DTensor.from_local(remake(), mesh, placements, shape=shape, stride=stride)


def _cast_again(source: Tensor, dtype: torch.dtype, stride: tuple[int, ...], view: Any) -> Tensor:
    if source.numel() and not source.untyped_storage().nbytes():
        raise RuntimeError("the backward pass needs a weight that FSDP has not gathered")
    cast = torch.empty_strided(source.shape, stride, dtype=dtype, device=source.device)
    return cast.copy_(source.detach()).as_strided(*view)


def _unchanged(tensor: Tensor, saved_version: int) -> Tensor:
    """Autograd makes this check itself only for tensors that no hook has packed."""
    if version(tensor) != saved_version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: a {tensor.dtype} tensor of shape {tuple(tensor.shape)}"
        )
    return tensor

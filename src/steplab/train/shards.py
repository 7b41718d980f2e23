"""Tensors that FSDP may have sharded. Each function takes plain tensors too."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def _library() -> Any:
    """The DTensor module, if loaded. It is slow to import, and no tensor is sharded before that."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(tensor: Any) -> bool:
    """Whether it is a DTensor, of which this rank has only some rows."""
    library = _library()
    return library is not None and isinstance(tensor, library.DTensor)


def local_part(tensor: Any) -> Tensor:
    """This rank's shard, without a copy. Call it with gradients off."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def full_tensor(tensor: Any) -> Tensor:
    """Gathers the full tensor. This is a collective, so every rank with a shard must call it."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        full = tensor.full_tensor()
    return full.wait() if hasattr(full, "wait") else full


def shard_like(values: Tensor, model: Any) -> Tensor:
    """Shards `values`, which every rank has in full, in the same way as `model`."""
    if not is_sharded(model):
        return values
    return _library().distribute_tensor(
        values, model.device_mesh, model.placements, src_data_rank=None
    )


def allow_mixed_tensors(needed: bool) -> AbstractContextManager[Any]:
    """Lets one foreach operation take both DTensors and plain tensors."""
    if not needed:
        return nullcontext()
    from torch.distributed.tensor.experimental import implicit_replication

    return implicit_replication()

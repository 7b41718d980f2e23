"""Tensors that FSDP may have sharded. Each function takes plain tensors too."""

import sys
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor


def _library() -> Any:
    """Slow to import, and until something has imported it no tensor is sharded."""
    return sys.modules.get("torch.distributed.tensor")


def is_sharded(tensor: Any) -> bool:
    """Whether this rank has only some of the tensor's rows."""
    library = _library()
    return library is not None and isinstance(tensor, library.DTensor)


def own_part(tensor: Any) -> Tensor:
    """This rank's values, in their own storage. Call it with gradients off."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """All the values. Every rank that has a part must ask."""
    if not is_sharded(tensor):
        return tensor
    with torch.no_grad():
        full = tensor.full_tensor()
    return full.wait() if hasattr(full, "wait") else full


def spread_like(values: Tensor, model: Any) -> Tensor:
    """The whole `values`, which every rank has, laid out over the ranks as `model` is."""
    if not is_sharded(model):
        return values
    return _library().distribute_tensor(
        values, model.device_mesh, model.placements, src_data_rank=None
    )


def beside_plain_tensors(needed: bool) -> AbstractContextManager[Any]:
    """Lets one list operation take both sharded and replicated tensors."""
    if not needed:
        return nullcontext()
    from torch.distributed.tensor.experimental import implicit_replication

    return implicit_replication()

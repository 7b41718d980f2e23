"""The private torch APIs that only deferred weights use."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves as leaves  # noqa: F401


def short_name(operator: Any) -> str:
    """`add_` for `aten.add_.Tensor`."""
    return operator._schema.name.partition("::")[2]


def storage_of(tensor: Tensor) -> torch.UntypedStorage:
    """Its storage, whatever a mode or a subclass would answer."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()

"""Every use that expert parallelism makes of a private torch API."""

import torch
from torch import Tensor


def has_saved_tensor_hooks() -> bool:
    """Whether autograd hands what it saves to hooks, as it does inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def mark_dynamic(tensor: Tensor, dim: int) -> None:
    """Asks torch.compile for a graph that takes any size along this dimension."""
    from torch._dynamo import maybe_mark_dynamic

    maybe_mark_dynamic(tensor, dim)

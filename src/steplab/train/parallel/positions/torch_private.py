"""Every use that context parallelism makes of a private torch API."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.distributed._functional_collectives import AsyncCollectiveTensor


def without_storage(kind: type[Tensor], shape: list[int], like: Tensor) -> Any:
    """An instance of a subclass with no data, so that code which bypasses its rules fails."""
    return Tensor._make_wrapper_subclass(kind, shape, dtype=like.dtype, device=like.device)


def ignoring_subclasses() -> Any:
    return torch._C.DisableTorchFunctionSubclass()


def all_reduce(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    """A functional collective, which a compiler can trace."""
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_reduce(part, "sum", group.group_name))


def all_to_all(
    rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
) -> Tensor:
    ops = torch.ops._c10d_functional
    return ops.wait_tensor(ops.all_to_all_single(rows, received, sent, group.group_name))


def waited(tensor: Tensor) -> Tensor:
    """The result of a collective as a plain tensor, which can be viewed and changed in place."""
    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


@cache
def route_autograd_functions(around: Callable[..., Any]) -> None:
    """Sends every later `Function.apply` to `around(function, apply, args, kwargs)`.

    Autograd functions do not consult `__torch_function__`. The base class is patched, so that
    aliases such as `gelu = Gelu.apply` are covered too. The patch stays, because a checkpoint calls
    the model again during the backward pass.
    """
    stock = vars(torch._C._FunctionBase)["apply"]

    def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
        return around(function, stock.__get__(None, function), args, kwargs)

    _SingleLevelFunction.apply = classmethod(apply)  # type: ignore[assignment]


def has_setup_context(function: Any) -> bool:
    return function.setup_context is not _SingleLevelFunction.setup_context

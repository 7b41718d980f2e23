"""Every use that context parallelism makes of a private torch API."""

from collections.abc import Callable
from itertools import count
from types import FunctionType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import _SingleLevelFunction
from torch.distributed._functional_collectives import AsyncCollectiveTensor

_serial = count()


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


def in_autograd_function() -> bool:
    """Whether the forward pass of an autograd function is running. Only that, and inference mode,
    turn forward-mode differentiation off."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def has_setup_context(function: Any) -> bool:
    return function.setup_context is not _SingleLevelFunction.setup_context


def is_traced_checkpoint(target: Any) -> bool:
    """Whether it is what Dynamo puts in a graph for `torch.utils.checkpoint`."""
    return target is torch.ops.higher_order.tag_activation_checkpoint


def is_tracing_failure(error: Exception) -> bool:
    """Whether Dynamo gave up before anything ran. A backend's own failure does not count."""
    errors = torch._dynamo.exc
    gave_up = errors.TorchDynamoException, errors.FailOnRecompileLimitHit
    return isinstance(error, gave_up) and not isinstance(error, errors.ShortenTraceback)


def graphs_unsplit_by_ddp() -> Any:
    """Under DDP, Dynamo would cut a graph at each bucket."""
    return torch._dynamo.config.patch(optimize_ddp=False)


def compile_as_one_call(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Compiles a function of tensors that only the backend looks into, and Dynamo does not."""
    opaque = torch.compiler.allow_in_graph(function)

    def call(*tensors: Any) -> Any:
        return opaque(*tensors)

    # Dynamo counts recompilations for each code object.
    code = call.__code__.replace(co_name=f"on_parts_{next(_serial)}")
    alone = FunctionType(code, call.__globals__, closure=call.__closure__)
    return torch.compile(alone, fullgraph=True, dynamic=False, **arguments)

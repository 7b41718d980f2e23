"""Every use that recording makes of a private torch API."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from steplab.train.operators import aten_operator

aten: Any = torch.ops.aten
_CPU = torch.device("cpu")
_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)

# The operators that public functions turn into on a GPU.
RMS_NORM = aten_operator("_fused_rms_norm")
RMS_NORM_BACKWARD = aten_operator("_fused_rms_norm_backward")
FLASH_ATTENTION = aten_operator("_scaled_dot_product_flash_attention")
EFFICIENT_ATTENTION = aten_operator("_scaled_dot_product_efficient_attention")
PLAIN_ATTENTION = aten_operator("_scaled_dot_product_attention_math")
CUDNN_RNN = aten_operator("_cudnn_rnn")
LSTM_CELL = aten_operator("_thnn_fused_lstm_cell")
GRU_CELL = aten_operator("_thnn_fused_gru_cell")
LOG_SOFTMAX = aten_operator("_log_softmax")
SOFTMAX = aten_operator("_softmax")
TO_COPY = aten_operator("_to_copy")


def storage_at(address: int, size: int) -> Any:
    """A storage over memory that it does not own."""
    return torch._C._construct_storage_from_data_pointer(address, _CPU, size)


@cache
def operator_named(name: str) -> Any:
    """From `aten.add.Tensor`, or `aten::add.Tensor`."""
    namespace, short, overload, *_ = *name.replace("::", ".").split("."), "default"
    return getattr(getattr(getattr(torch.ops, namespace), short), overload)


@cache
def short_name(operator: Any) -> str:
    return operator._schema.name.partition("::")[2]


@cache
def written_arguments(operator: Any) -> tuple[tuple[int, str], ...]:
    """The position and the name of each argument that it changes."""
    arguments = enumerate(operator._schema.arguments)
    return tuple((i, a.name) for i, a in arguments if a.alias_info and a.alias_info.is_write)


@cache
def return_types(operator: Any) -> list[str]:
    return [str(each.type) for each in operator._schema.returns]


def by_name(operator: Any, args: Any, kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """All of a call's arguments, with the defaults of those that it leaves out."""
    defaults = _defaults(operator)
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


@cache
def _defaults(operator: Any) -> dict[str, Any]:
    return {argument.name: argument.default_value for argument in operator._schema.arguments}


def running_node() -> Any:
    """The node of autograd's graph that this thread is running, if any."""
    return torch._C._current_autograd_node()


def node_number(node: Any) -> int:
    """Nodes are numbered as the forward pass makes them."""
    return node._sequence_nr()


def next_node_number() -> int:
    return torch._C._autograd._get_sequence_nr()


def prefers_channels_last(tensor: Tensor) -> bool:
    return torch._prims_common.suggest_memory_format(tensor) != torch.contiguous_format


def sparse_of(indices: Tensor, values: Tensor, shape: Any, coalesced: bool) -> Tensor:
    """Nothing is read or copied."""
    return aten._sparse_coo_tensor_with_dims_and_tensors(
        len(indices),
        values.ndim - 1,
        shape,
        indices,
        values,
        dtype=values.dtype,
        layout=torch.sparse_coo,
        device=values.device,
        is_coalesced=coalesced,
    )


def sparse_parts(tensor: Tensor) -> list[Tensor]:
    """The dense tensors that hold a sparse one, its values last."""
    if tensor.is_sparse:
        return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]


def autocast_operators(device: str) -> set[str]:
    """The aten operators that autocast has a rule for. A CPU build knows CUDA's too."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device.upper()}")
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def without_autocast() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(_AUTOCAST)


def without_function_modes() -> AbstractContextManager[Any]:
    """A context in which no `TorchFunctionMode` is called."""
    return torch._C.DisableTorchFunction()


def composite(operator: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs torch's own decomposition of an operator, even if its kernel has been replaced."""
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)


def whole(operator: Any, *args: Any) -> Any:
    """Calls a GPU-only operator as a single operator, without autograd recording it."""
    with torch._C._AutoDispatchBelowAutograd():
        return operator(*args)


@contextmanager
def replaced(key: str, kernels: Mapping[str, Callable[..., Any]]) -> Iterator[None]:
    """A context in which these operators have other kernels for a dispatch key."""
    library = torch.library.Library("aten", "IMPL")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
            for name, kernel in kernels.items():
                library.impl(name, kernel, key, allow_override=True)
        yield
    finally:
        library._destroy()


@contextmanager
def fake_process_group(rank: int, ranks: int) -> Iterator[None]:
    """A process group whose other ranks do not exist."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        yield
    finally:
        dist.destroy_process_group()


def finished_work() -> Any:
    """A finished `Work`, for a collective operator to return."""
    return torch._C._distributed_c10d.FakeWork().boxed()


def group_size(group: Any) -> int:
    """The size of the process group that a collective operator was given."""
    return dist.ProcessGroup.unbox(group).size()

"""The private torch APIs that several parts of training use, each behind one function."""

import sys
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode as OperatorMode  # noqa: F401
from torch.utils._pytree import tree_leaves
from torch.utils._pytree import tree_map as map_leaves  # noqa: F401

_BROADCAST_BYTES = 250 * 2**20


def broadcast_from_first(tensors: list[Tensor], group: dist.ProcessGroup) -> None:
    """Overwrites the tensors with those of the group's first rank, in few messages."""
    if tensors:
        dist._broadcast_coalesced(group, [t.detach() for t in tensors], _BROADCAST_BYTES, 0)


def set_default_timeout(limit: timedelta) -> None:
    """Sets the timeout of all later process groups, which do not inherit that of the first."""
    defaults: Any = dist.distributed_c10d
    defaults.default_pg_timeout = defaults.default_pg_nccl_timeout = limit


@cache  # the kernel stays registered only while its Library is alive
def split_coalesced_all_gathers(dispatch_key: str) -> torch.library.Library:
    """Replaces each coalesced all-gather, which is how a DTensor gathers, with plain ones.

    gloo's coalesced all-gather reads a GPU's memory as the host's, and crashes. Its other
    collectives copy to the host first.
    """
    library = torch.library.Library("c10d", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that a kernel is overridden
        name = "allgather_into_tensor_coalesced_"
        library.impl(name, _gather_each, dispatch_key, allow_override=True)
    return library


def _gather_each(
    outputs: list[Tensor], inputs: list[Tensor], boxed: Any, *_: Any, **__: Any
) -> Any:
    group = dist.ProcessGroup.unbox(boxed)
    for output, part in zip(outputs, inputs, strict=True):
        rows = list(output.detach().view(group.size(), part.numel()))
        work = dist.all_gather(rows, part.detach().flatten(), group, async_op=True)
        work.wait()
    return work.boxed()


def flatten_mesh(mesh: Any, name: str) -> Any:
    """The mesh's dimensions as one. The root mesh keeps the result, and its process groups."""
    return mesh._flatten(name)


def concatenate_meshes(meshes: list[Any]) -> Any:
    """One mesh with the dimensions of all of these, which are parts of one root mesh."""
    return type(meshes[0])._concatenate(meshes)


def hide_from_ddp(module: nn.Module, names: Iterable[str]) -> None:
    """Makes DDP leave these parameters and buffers alone."""
    vars(module)["_ddp_params_and_buffers_to_ignore"] = list(names)


def raise_dynamo_bucket_size(ddp: nn.parallel.DistributedDataParallel) -> None:
    """Raises to 1 MiB the bucket size by which Dynamo splits its graph, which fails below that.

    DDP's reducer has its own copy of the size, so the real buckets do not change.
    """
    ddp.bucket_bytes_cap = max(ddp.bucket_bytes_cap, 2**20)


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass: runs `callback` when it ends, before those queued later."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def autograd_nodes(roots: Iterable[Any]) -> set[Any]:
    """The autograd nodes that a backward pass from these tensors or edges would run."""
    nodes = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
    pending: list[Any] = [node for node in nodes if node is not None]
    seen = set(pending)
    while pending:
        fresh = {step for step, _ in pending.pop().next_functions if step} - seen
        seen |= fresh
        pending += fresh
    return seen


def in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def version(tensor: Tensor) -> int:
    """A number that grows with each in-place change."""
    return tensor._version


def gradient_hooks(tensor: Tensor) -> tuple[Any, Any]:
    """The dicts that autograd calls a tensor's hooks from, before and after accumulation. Each is
    None until it has had one."""
    return tensor._backward_hooks, tensor._post_accumulate_grad_hooks


def share_gradient_hooks(source: Tensor, target: Tensor) -> None:
    """What `register_hook` adds to either, now or later, runs on both."""
    if source._backward_hooks is None:
        source._backward_hooks = OrderedDict()
    target._backward_hooks = source._backward_hooks


def forward_hooks(module: nn.Module) -> list[Any]:
    """The hooks that run before and after the module's forward."""
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts of a module's own parameters and buffers."""
    return module._parameters, module._buffers


def submodule_table(module: nn.Module) -> dict[str, Any]:
    """The dict of a module's own submodules."""
    return module._modules


def is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a tensor subclass that keeps its values in other tensors."""
    return hasattr(tensor, "__tensor_flatten__")


def has_own_storage(tensor: Tensor) -> bool:
    """False for sparse tensors, and for subclasses that wrap other tensors."""
    wraps = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not wraps and torch._C._has_storage(tensor)


def mark_as_parameter(tensor: Any) -> None:
    """Makes `isinstance(tensor, nn.Parameter)` true, even if it is not a leaf."""
    tensor._is_param = True


def copy_attributes(source: Tensor, target: Tensor) -> None:
    """Copies the Python attributes, except the mark above."""
    vars(target).update((k, v) for k, v in vars(source).items() if k != "_is_param")


def run_first_in_backward(tensor: Any) -> None:
    """Makes autograd run the tensor's node as soon as its gradient is complete."""
    tensor.grad_fn._set_sequence_nr(2**62)


def untracked_view(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A view that autograd treats as a new tensor. Nothing else may use the original."""
    return torch.ops.aten._unsafe_view.default(tensor, shape)


def storages_of(tensors: Iterable[Any]) -> set[int]:
    """Ids of the storages that hold the tensors' values, even empty ones or inside wrappers."""
    found = set()
    for tensor in tensors:
        if is_wrapper(tensor):
            inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
            found |= storages_of(each for each in inner if isinstance(each, Tensor))
        elif torch._C._has_storage(tensor):
            found.add(tensor.untyped_storage()._cdata)
    return found


def written_arguments(operator: Any, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    """The arguments that the operator changes in place."""
    return [
        args[at] if at < len(args) else kwargs.get(argument.name)
        for at, argument in enumerate(operator._schema.arguments)
        if argument.alias_info is not None and argument.alias_info.is_write
    ]


def storages_written(operator: Any, args: Any, kwargs: dict[str, Any]) -> set[int]:
    """Those that a call may change in place. The schemas of c10d's collectives do not say."""
    if operator.namespace == "c10d":
        written = list(args)
    elif hasattr(operator, "_schema") and operator._schema.is_mutable:
        written = written_arguments(operator, args, kwargs)
    else:
        return set()
    return storages_of(each for each in tree_leaves(written) if isinstance(each, Tensor))


def shares_storage(tensor: Tensor) -> bool:
    """Whether another tensor uses its storage. The storage's Python object counts as a user."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2


def wait_for_collective(output: Tensor) -> None:
    """Waits for the functional collective that writes this tensor, if it has not ended."""
    torch.ops._c10d_functional.wait_tensor(output)


def is_tracing() -> bool:
    """Whether a compiler is running this code on fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


@contextmanager
def around_attention(device: torch.device, wrapper: Callable[..., Tensor]) -> Iterator[None]:
    """Turns each call of `scaled_dot_product_attention` into `wrapper(attention, *args)`.

    A mode would miss the calls inside `nn.MultiheadAttention`, and would change what Dynamo does.
    """
    operator = torch.ops.aten.scaled_dot_product_attention.default
    stock = torch.library.get_kernel(operator, key := f"Autograd{device.type.upper()}")

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
        return wrapper(partial(stock.call_boxed, keys), *args, **kwargs)

    try:
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl(operator, kernel, key, with_keyset=True)
            operator._dispatch_cache.clear()
            yield
    finally:
        operator._dispatch_cache.clear()


def stored_values(tensor: Tensor) -> Tensor:
    """The tensor itself, or a view of a sparse one's values."""
    return tensor._values() if tensor.is_sparse else tensor


def sparse_sum(first: Tensor, second: Tensor) -> Tensor:
    """Adds two sparse tensors by concatenating their entries, as CUDA does."""
    indices = torch.cat([first._indices(), second._indices()], dim=1)
    values = torch.cat([first._values(), second._values()])
    return torch.sparse_coo_tensor(indices, values, first.shape, check_invariants=False)


def foreach(operation: str, *args: Any, **kwargs: Any) -> Any:
    """A tensor method such as `mul_` on lists of tensors, in few kernels."""
    return getattr(torch, f"_foreach_{operation}")(*args, **kwargs)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target, in few kernels."""
    if targets:
        torch._foreach_copy_(targets, sources)


def multiply_all(tensors: list[Tensor], factor: Tensor) -> None:
    """Multiplies dense tensors in place by a 0-dim tensor."""
    for alike in by_dtype(tensors):
        torch._foreach_mul_(alike, factor)


def unscale_all(tensors: list[Tensor], factor: Tensor, overflow: Tensor) -> None:
    """Like `multiply_all`, and sets `overflow` to 1 if any value was not finite."""
    for alike in by_dtype(torch.view_as_real(t) if t.is_complex() else t for t in tensors):
        torch._amp_foreach_non_finite_check_and_unscale_(alike, overflow, factor.float())


def norms(tensors: list[Tensor]) -> list[Tensor]:
    """The 2-norm of each fp16 tensor, in fp32."""
    return list(torch._foreach_norm(tensors, 2, torch.float32)) if tensors else []


def total_norm(tensors: list[Tensor]) -> Tensor:
    """The 2-norm of all the values together, in at least fp32."""
    norms: list[Tensor] = []
    for alike in by_dtype(tensors):
        norms += torch._foreach_norm(alike, 2, torch.promote_types(alike[0].dtype, torch.float32))
    return torch.linalg.vector_norm(torch.stack(norms)) if norms else torch.zeros(())


def by_dtype(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """The grouping that torch's list operations need for their fast path."""
    groups = defaultdict(list)
    for tensor in tensors:
        groups[tensor.dtype].append(tensor)
    return list(groups.values())


def update_scale(scale: Tensor, good_steps: Tensor, overflow: Tensor, interval: int) -> None:
    """GradScaler's rule: halves the scale on overflow, doubles it after `interval` good steps."""
    torch._amp_update_scale_(scale, good_steps, overflow, 2.0, 0.5, interval)


def skips_on_device(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimizer reads a `found_inf` tensor itself, as the fused ones do."""
    return getattr(optimizer, "_step_supports_amp_scaling", False)


@contextmanager
def around_newton_schulz(wrapper: Callable[..., Tensor]) -> Iterator[None]:
    """Makes Muon call `wrapper(orthogonalize, update, *settings)` for each matrix."""
    muon: Any = sys.modules["torch.optim._muon"]
    original = muon._zeropower_via_newtonschulz
    muon._zeropower_via_newtonschulz = partial(wrapper, original)
    try:
        yield
    finally:
        muon._zeropower_via_newtonschulz = original


def strided_shard(dim: int, earlier_shards: int) -> Any:
    """The placement that shards what later axes of the mesh have already cut into so many parts."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return _StridedShard(dim, split_factor=earlier_shards)


def set_shard(tensor: Any, shard: Tensor) -> None:
    """Gives a DTensor other storage for this rank's shard."""
    tensor._local_tensor = shard


def all_gather_flat(whole: Tensor, part: Tensor, group: dist.ProcessGroup) -> None:
    """`all_gather_into_tensor`, under the name that this version of torch prefers."""
    getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(whole, part, group)


def compile_totals() -> tuple[float, int]:
    """Seconds that Dynamo and its backends have spent in this process, and graphs made."""
    utils = sys.modules.get("torch._dynamo.utils")
    if utils is None:
        return 0.0, 0
    spent = utils.cumulative_time_spent_ns
    nanoseconds = spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0)
    return nanoseconds / 1e9, utils.counters["stats"]["unique_graphs"]


def backend_function(name: str) -> Callable[..., Any]:
    """The function behind a registered backend's name."""
    from torch._dynamo import lookup_backend

    return lookup_backend(name)


def inductor_option_types() -> dict[str, Any]:
    """Inductor's options, each with the type of its values."""
    from torch._inductor import config

    settings: Any = config
    return {name: settings.get_type(name) for name in settings.get_config_copy()}


def inductor_mode_options(mode: str) -> dict[str, Any]:
    """The options that a mode of torch.compile stands for."""
    from torch._inductor import list_mode_options

    return dict(list_mode_options(mode))


def with_side_effects_once(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets Dynamo trace a checkpointed block with Python side effects, which then happen once."""
    from torch._dynamo import config

    return config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)(function)


def with_freezing(function: Callable[..., Any]) -> Callable[..., Any]:
    """Sets Inductor's global `freezing` flag, which Dynamo reads instead of the compile option."""
    from torch._inductor import config

    return config.patch(freezing=True)(function)


def graph_breaks() -> list[tuple[str, str]]:
    """The reason and the place of each graph break in this process.

    Dynamo meets a break again in every function around it, and its own counter counts each.
    """
    from torch._dynamo.utils import counters, graph_break_reasons

    found = dict.fromkeys(
        (each.reason, f"{each.user_stack[-1].filename}:{each.user_stack[-1].lineno}")
        for each in graph_break_reasons
        if each.user_stack
    )
    titles = {reason.strip().partition("\n")[0] for reason, _ in found}
    # When Dynamo skips a whole function, it counts a break but records no location.
    others = [r for r in counters["graph_break"] if r.strip().partition("\n")[0] not in titles]
    return [*found, *((reason, "") for reason in others)]


def cache_lookups() -> tuple[int, int]:
    """Hits and misses of Inductor's cache of compiled graphs in this process."""
    from torch._dynamo.utils import counters

    return counters["inductor"]["fxgraph_cache_hit"], counters["inductor"]["fxgraph_cache_miss"]


def use_eager_rng() -> None:
    """Makes Inductor take its random numbers from torch's kernels instead of generating its own."""
    from torch._inductor import config

    config.fallback_random = True

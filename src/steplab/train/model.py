"""Builds a workload's model, with weights that depend on the seed alone."""

import random
from contextlib import nullcontext
from functools import partial
from itertools import chain

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from steplab.core.errors import InputError
from steplab.core.setup import Setup
from steplab.core.workload import Workload
from steplab.train.deferred.weights import DeferredWeights
from steplab.train.gradient_hooks import copy_hooks
from steplab.train.parameters import is_placeholder, parameter_like, weight_count


def seed_everything(seed: int) -> None:
    """Seeds torch (every device), numpy and Python."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def seed_replica(seed: int, replica: int, steps: int = 0) -> None:
    """Seeds all generators with a stream that is unique to this seed, replica and step count."""
    seed_everything(int(np.random.SeedSequence([seed, replica, steps]).generate_state(1)[0]))


def build_model(workload: Workload, seed: int) -> nn.Module:
    """The workload's model on the CPU, in its original dtype."""
    return _initialize(_construct(workload, seed), workload)


def deferred_weights(workload: Workload, setup: Setup) -> DeferredWeights | None:
    """None where every rank builds the whole model."""
    split = setup.shards_weights or setup.tp * setup.ep * setup.pp > 1
    if not (split and (workload.init or workload.defer_weights)) or workload.parallelize:
        return None
    # FSDP makes every weight contiguous. A pipeline records their strides, and tp keeps them.
    return DeferredWeights(setup.channels_last and not (setup.shards_weights and setup.pp == 1))


def build_replica(
    workload: Workload,
    setup: Setup,
    peers: dist.ProcessGroup | None,
    deferred: DeferredWeights | None,
) -> tuple[nn.Module, int, list[nn.Parameter]]:
    """Builds this replica's model, and applies the workload's `parallelize` if it has one.

    Returns the model, the unsharded model's parameter count, and the parameters that only this rank
    holds. With `deferred`, the large parameters are placeholders until its `fill` is called.
    """
    if peers is not None and workload.has_sharders and workload.init is not None:
        # Sharded first, so that what goes to other ranks is never allocated here.
        model = _construct(workload, setup.seed)
        count, local = _count(model), set(_parallelize(model, workload, setup, peers))
        names = [name for name, parameter in model.named_parameters() if parameter in local]
        return _initialize(model, workload), count, [model.get_parameter(name) for name in names]
    build = partial(build_model, workload, setup.seed)
    model = deferred.build(build) if deferred else build()
    return model, _count(model), _parallelize(model, workload, setup, peers)


def _parallelize(
    model: nn.Module, workload: Workload, setup: Setup, peers: dist.ProcessGroup | None
) -> list[nn.Parameter]:
    if peers is None or workload.parallelize is None:
        return []
    keys = {"sharder": setup.with_sharder(True).sharder} if workload.has_sharders else {}
    return list(workload.parallelize(model, peers, **keys) or ())


def _count(model: nn.Module) -> int:
    return sum(map(weight_count, model.parameters()))


def _construct(workload: Workload, seed: int) -> nn.Module:
    """Calls the workload's `model()`: on the meta device, if the workload has an `init`."""
    seed_everything(seed)
    with nullcontext() if workload.init is None else torch.device("meta"):
        return _call_builder(workload)


def _initialize(model: nn.Module, workload: Workload) -> nn.Module:
    if workload.init is not None:
        _give_storage(model)
        with torch.no_grad():
            workload.init(model)
    if any(map(nn.parameter.is_lazy, chain(model.parameters(), model.buffers()))):
        _shape_lazy_layers(model, workload)
    return model


def _call_builder(workload: Workload) -> nn.Module:
    model = workload.model()
    if not isinstance(model, nn.Module):
        raise InputError(f"Workload.model must return an nn.Module, not {type(model).__name__}")
    return model


def _give_storage(model: nn.Module) -> None:
    """Allocates the model's meta tensors on the CPU. `to_empty` would untie tied weights."""
    stored: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for name, tensor in chain(
            list(module.named_parameters(recurse=False, remove_duplicate=False)),
            list(module.named_buffers(recurse=False, remove_duplicate=False)),
        ):
            if tensor.is_meta:
                if tensor not in stored:
                    stored[tensor] = _zeros_like(tensor)
                setattr(module, name, stored[tensor])


def _zeros_like(tensor: Tensor) -> Tensor:
    """Zeros, so that a tensor that `init` skips does not hold uninitialized memory."""
    zeros = torch.zeros_like(tensor, device="cpu")
    if not isinstance(tensor, nn.Parameter):
        return zeros
    parameter = parameter_like(tensor, zeros)
    copy_hooks(tensor, parameter)
    return parameter


def _shape_lazy_layers(model: nn.Module, workload: Workload) -> None:
    modes = [(module, module.training) for module in model.modules()]
    with torch.no_grad():
        workload.loss(model.eval(), workload.batch(workload.usual_batch))
    for module, training in modes:
        module.training = training


def place_model(
    model: nn.Module, device: torch.device, dtype: torch.dtype | None, channels_last: bool
) -> None:
    """Casts and moves the model in place. Its parameters stay the same objects."""
    shapes = {each: each.shape for each in model.parameters() if is_placeholder(each)}
    for placeholder in shapes:  # a cast would give each of its elements memory
        placeholder.data = placeholder.new_zeros(())
    # `to(dtype)` would make complex weights real, and `to(memory_format)` refuses 5-D ones.
    if dtype == torch.float16:
        model.half()
    elif dtype == torch.bfloat16:
        model.bfloat16()
    model.to(device)
    if channels_last:
        for tensor in chain(model.parameters(), model.buffers()):
            if tensor.ndim == 4:
                tensor.data = tensor.data.to(memory_format=torch.channels_last)
    for placeholder, shape in shapes.items():
        placeholder.data = placeholder.data.expand(shape)

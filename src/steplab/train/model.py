"""Builds a workload's model, with weights that depend on the seed alone."""

import random
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn

from steplab.spec.errors import InputError
from steplab.spec.workload import Workload


def seed_everything(seed: int) -> None:
    """Seeds torch (every device), numpy and Python."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def seed_replica(seed: int, replica: int, steps: int = 0) -> None:
    """Starts a random stream that no other seed, replica or number of finished steps shares."""
    seed_everything(int(np.random.SeedSequence([seed, replica, steps]).generate_state(1)[0]))


def build_model(workload: Workload, seed: int) -> nn.Module:
    """The workload's model on the CPU, in the number format that it was written in."""
    seed_everything(seed)
    if workload.init is None:
        model = _call_builder(workload)
    else:
        with torch.device("meta"):
            model = _call_builder(workload)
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
    """Like `to_empty`, which would untie tied weights."""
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
    """Zeros, so that what `init` leaves out does not depend on old memory."""
    zeros = torch.zeros_like(tensor, device="cpu")
    return nn.Parameter(zeros, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else zeros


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

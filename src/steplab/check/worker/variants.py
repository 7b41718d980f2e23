"""Applies a `Variant` to a workload. The setup and the reference both get the changed workload."""

import dataclasses
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steplab.check.measurements import ROUNDING, Variant
from steplab.check.worker.torch_private import grouped_products_in_fp64
from steplab.core.setup import Setup
from steplab.core.workload import Workload
from steplab.train.batches import map_tensors
from steplab.train.model import build_model
from steplab.train.patching import patched

_ATTENTION = F.scaled_dot_product_attention
_DROPOUTS = (
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "alpha_dropout",
    "feature_alpha_dropout",
)
_RATE = re.compile(r"dropout|pdrop|drop_(prob|rate|path)|layerdrop")
_DROPPING_LAYER = re.compile(r"drop|stochastic", re.IGNORECASE)


def apply_variant(workload: Workload, setup: Setup, variant: Variant, sample: Any) -> Workload:
    """`sample` is a batch for calibrating frozen norms. It must be the same on every rank."""

    def build() -> nn.Module:
        with default_dtype(torch.float32):  # so that every variant gets the same weights
            model = build_model(workload, setup.seed)
            if not model.training:
                model.train()
            if variant.no_dropout:
                _zero_rates(model)
            if variant.retry:
                _move_weights(model, max(1e-3, 4 * ROUNDING[setup.precision]), variant.retry)
            if variant.frozen_norms:
                _freeze_norms(model, workload, sample)
        return model.double() if variant.fp64 else model

    batch = (lambda n: batch_to_fp64(workload.batch(n))) if variant.fp64 else workload.batch
    return dataclasses.replace(workload, model=build, batch=batch, init=None)


@contextmanager
def global_settings(variant: Variant) -> Iterator[None]:
    """Applies the part of a variant that affects the whole process."""
    with ExitStack() as stack:
        if variant.fp64:
            stack.enter_context(default_dtype(torch.float64))
        if variant.no_dropout:  # for dropout rates that are hard-coded in a forward pass
            for name in _DROPOUTS:
                stack.enter_context(patched(F, name, _no_dropout))
            stack.enter_context(
                patched(F, "scaled_dot_product_attention", _attention_without_dropout)
            )
        yield


@contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    before = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        with grouped_products_in_fp64() if dtype == torch.float64 else nullcontext():
            yield
    finally:
        torch.set_default_dtype(before)


def batch_to_fp64(batch: Any) -> Any:
    return map_tensors(lambda t: t.double() if t.is_floating_point() else t, batch)


def batch_norms(model: nn.Module) -> list[Any]:
    """The layers that now normalise by batch statistics, and have running ones to use instead."""
    return [
        module
        for module in model.modules()
        if module.training and isinstance(getattr(module, "running_var", None), Tensor)
    ]


def _no_dropout(
    input: Tensor, p: float = 0.0, training: bool = False, inplace: bool = False
) -> Tensor:
    return input


def _attention_without_dropout(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    return _ATTENTION(query, key, value, attn_mask, 0.0, is_causal, **options)


def _zero_rates(model: nn.Module) -> None:
    for module in model.modules():
        drops = _DROPPING_LAYER.search(type(module).__name__)
        for name, value in vars(module).items():
            if isinstance(value, float) and (_RATE.search(name) or (drops and name == "p")):
                setattr(module, name, 0.0)


@torch.no_grad()
def _move_weights(model: nn.Module, by: float, seed: int) -> None:
    generator = torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        if weight.is_floating_point():
            weight.mul_(1 + by * torch.randn(weight.shape, generator=generator).to(weight))


@torch.no_grad()
def _freeze_norms(model: nn.Module, workload: Workload, sample: Any) -> None:
    """Makes each batch norm divide by the RMS of its input on `sample`, and subtract nothing.

    Subtracting the batch mean is what makes a deep untrained network amplify rounding errors. The
    default running statistics would avoid that too, but would let activations explode or vanish.
    """

    def calibrate(layer: Any, inputs: tuple[Tensor, ...]) -> None:
        layer.running_mean.zero_()
        layer.running_var.fill_(inputs[0].square().mean().item() or 1.0)

    with ExitStack() as hooks:
        for layer in batch_norms(model):
            layer.eval()
            hooks.enter_context(layer.register_forward_pre_hook(calibrate))
        workload.loss(model, map_tensors(torch.clone, sample, fresh=True))

"""Attributes, autograd's bookkeeping, and calls that read values into Python."""

from typing import Any

from torch import Tensor

from steplab.train.parallel.positions.refusal import UNKNOWN, NoSplitRule
from steplab.train.parallel.positions.rules.table import rule
from steplab.train.parallel.positions.split_tensor import (
    SplitTensor,
    TorchCall,
    local_of,
    part_of,
    whole_of,
)


def attribute(call: TorchCall) -> Any:
    value = call.on(local_of)
    if isinstance(value, Tensor) or len(call.tensors) > 1:
        raise NoSplitRule(UNKNOWN)
    return value


@rule("_base")
def _base(call: TorchCall) -> Any:
    """FSDP asks whether a tensor is a view."""
    return None if call.on(local_of) is None else call.input


@rule(
    "is_contiguous stride storage_offset element_size get_device is_inference is_signed is_conj "
    "is_neg is_pinned result_type retain_grad record_stream _is_view "
    "new new_zeros new_ones new_full new_empty new_tensor"
)
def _of_the_part(call: TorchCall) -> Any:
    return call.on_input() if call.name.startswith("new") else call.on(local_of)


@rule("item tolist numpy __array__ __bool__ __float__ __int__ __format__ equal allclose histc")
@rule("nonzero argwhere")
def _of_the_whole(call: TorchCall) -> Any:
    return call.on(whole_of)


@rule("register_hook")
def _register_hook(call: TorchCall) -> Any:
    """The user's hook sees the gradient as it would in one process."""
    hook, split = call.argument(1, "hook"), call.split
    if (getattr(hook, "__module__", None) or "").startswith(("torch.", "steplab.train.")):
        return call.on(local_of)

    def on_part(grad: Tensor) -> Tensor | None:
        changed = hook(given := SplitTensor.of(grad / split.ranks.size, split))
        return part_of(given if changed is None else changed, split) * split.ranks.size

    return call.input.local.register_hook(on_part)

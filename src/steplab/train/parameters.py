"""What a parameter has besides its values: its class, its attributes and `requires_grad`."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


def parameter_like(parameter: Tensor, values: Tensor) -> nn.Parameter:
    """A parameter with these values, and the other's class, attributes and `requires_grad`."""
    new = nn.Parameter(values, parameter.requires_grad)
    if type(new) is nn.Parameter and issubclass(type(parameter), nn.Parameter):
        kind: Any = type(parameter)
        new.__class__ = kind  # set directly, since its constructor may take other arguments
    share_attributes(parameter, new)
    return new


def weight_count(parameter: Tensor) -> int:
    """The number of its elements or, if it is quantized, of the weights that are packed into it."""
    return getattr(parameter, "steplab_count", parameter.numel())


def placeholder_like(tensor: Tensor) -> Tensor:
    """A CPU tensor of this shape and dtype that takes no memory. Its values mean nothing."""
    return torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)


def is_placeholder(tensor: Tensor) -> bool:
    """Whether it is a parameter without values of its own."""
    plain = isinstance(tensor, nn.Parameter) and tensor.layout == torch.strided
    return plain and tensor.numel() > 1 and not any(tensor.stride())


def substitute(model: nn.Module, replacements: Mapping[Tensor, nn.Parameter]) -> None:
    """Replaces parameters wherever they are registered, so that tied ones stay tied."""
    for module in model.modules():
        for name, old in list(module.named_parameters(recurse=False, remove_duplicate=False)):
            if old in replacements:
                setattr(module, name, replacements[old])


@contextmanager
def trainable(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Unfreezes the parameters temporarily: autograd accepts no hook or edge on a frozen one."""
    frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def share_attributes(source: Tensor, target: Tensor) -> None:
    """Makes both tensors share one `__dict__`, so that later attributes appear on both too."""
    inner = target.__tensor_flatten__()[0] if hasattr(target, "__tensor_flatten__") else ()
    if vars(target).keys().isdisjoint(inner):
        vars(source).update(vars(target))
        target.__dict__ = vars(source)
    else:  # a wrapper that keeps its values in attributes, which must stay its own
        target.__dict__ = vars(source) | vars(target)

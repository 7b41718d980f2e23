"""Makes tiny versions of convolutional networks whose constructors fix their widths and depths.

The library's model is built on the meta device, and some blocks are removed. One forward pass then
resizes each remaining layer to fit its input. The classes and their `forward` methods do not
change, so the tiny version is wired like the full one.
"""

from collections.abc import Callable, Sequence
from fnmatch import fnmatchcase
from functools import partial

import torch
from torch import Tensor, nn

_NARROWEST = 4  # With fewer channels, ReLU too often makes a whole gradient zero.


def shrunk(
    build: Callable[[], nn.Module], shape: Sequence[int], divide: int, drop: Sequence[str] = ()
) -> nn.Module:
    """The classifier, `divide` times narrower and without the modules that match `drop`.

    `shape` is one sample's. Only convolutions, linear layers and norms may hold parameters.
    """
    with torch.device("meta"):
        model = build()
    for pattern in drop:
        _drop(model, pattern)
    layers = [module for module in model.modules() if list(module.parameters(recurse=False))]
    hooks = [
        # The last layer keeps an output for each class.
        layer.register_forward_pre_hook(partial(_fit, divide=1 if layer is layers[-1] else divide))
        for layer in layers
    ]
    with torch.no_grad():
        model.eval()(torch.zeros(1, *shape))
    for hook in hooks:
        hook.remove()
    return model.train()


def _drop(model: nn.Module, pattern: str) -> None:
    depth = pattern.count(".")
    names = [name for name, _ in model.named_modules() if name.count(".") == depth]
    matches = [name for name in names if fnmatchcase(name, pattern)]
    if not matches:
        raise ValueError(f"{type(model).__name__} has no module {pattern}")
    has_identity = any(isinstance(module, nn.Identity) for module in model.modules())
    for name in matches:
        path, _, child = name.rpartition(".")
        parent = model.get_submodule(path)
        if isinstance(parent, nn.Sequential | nn.ModuleDict):
            delattr(parent, child)
        else:  # The parent calls it by name. Use a no-op of a type that the model already has.
            setattr(parent, child, nn.Identity() if has_identity else nn.Sequential())


def _fit(layer: nn.Module, inputs: tuple[Tensor, ...], divide: int) -> None:
    channels = inputs[0].shape[1]
    match layer:
        case nn.Conv2d():
            if layer.groups == layer.in_channels:
                layer.groups = layer.out_channels = channels
            else:
                layer.groups = max(1, layer.groups // divide)
                layer.out_channels = _narrowed(layer.out_channels, divide)
            layer.in_channels = channels
            _new_weights(layer, layer.out_channels, channels // layer.groups, *layer.kernel_size)
        case nn.Linear():
            layer.in_features, layer.out_features = channels, _narrowed(layer.out_features, divide)
            _new_weights(layer, layer.out_features, channels)
        case nn.BatchNorm2d():
            layer.num_features = channels
            layer.running_mean, layer.running_var = torch.zeros(channels), torch.ones(channels)
            layer.num_batches_tracked = torch.tensor(0)
            _new_affine(layer, channels)
        case nn.GroupNorm():
            layer.num_channels, layer.num_groups = channels, max(1, layer.num_groups // divide)
            _new_affine(layer, channels)
        case _:
            raise TypeError(f"cannot narrow a {type(layer).__name__}")


def _narrowed(width: int, divide: int) -> int:
    return min(width, max(_NARROWEST, width // divide))


def _new_weights(layer: nn.Conv2d | nn.Linear, *shape: int) -> None:
    # Unit gain: without norm layers, activations then neither vanish nor saturate the softmax.
    weight = nn.init.kaiming_normal_(torch.empty(shape), nonlinearity="linear")
    layer.weight = nn.Parameter(weight)
    if layer.bias is not None:
        layer.bias = nn.Parameter(torch.zeros(shape[0]))


def _new_affine(layer: nn.BatchNorm2d | nn.GroupNorm, channels: int) -> None:
    # With no shift, a scale passes through ReLU and a depthwise convolution, and the next norm
    # removes it. Its gradient would then be little more than rounding error.
    layer.weight = nn.Parameter(torch.empty(channels).uniform_(0.8, 1.2))
    layer.bias = nn.Parameter(torch.empty(channels).uniform_(-0.5, 0.5))

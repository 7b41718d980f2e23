"""Building blocks that several of the papers share."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

Layer = Callable[..., nn.Module]


def conv_unit(
    inputs: int,
    outputs: int,
    kernel: int = 3,
    stride: int = 1,
    norm: Layer = nn.BatchNorm2d,
    **options: Any,
) -> nn.Sequential:
    """Convolution, norm and ReLU. It divides the image's size by the stride."""
    conv = nn.Conv2d(inputs, outputs, kernel, stride, (kernel - 1) // 2, **options)
    return nn.Sequential(conv, norm(outputs), nn.ReLU(inplace=True))


def mlp(sizes: Sequence[int], activation: Layer = nn.ReLU) -> nn.Sequential:
    """Linear layers from the first size to the last, with activations between them."""
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


class Residual(nn.Module):
    """Two normalised convolutions added to their input, as in Johnson et al. (2016)."""

    def __init__(self, width: int, **options: Any) -> None:
        super().__init__()
        first, second = (conv_unit(width, width, **options) for _ in range(2))
        self.branch = nn.Sequential(*first, *second[:-1])

    def forward(self, x: Tensor) -> Tensor:
        return x + self.branch(x)

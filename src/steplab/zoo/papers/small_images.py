"""Classifiers of small images: CIFAR-10's ResNet and DenseNet, and MAML's Omniglot network."""

from functools import partial

import torch
from torch import Tensor, nn

from steplab.core.workload import Workload
from steplab.zoo.arguments import Count
from steplab.zoo.images import classifier, require_size
from steplab.zoo.papers.layers import conv_unit

_CIFAR_CLASSES = 10
_OMNIGLOT_WAYS = 5


def resnet(widths: list[int], blocks: int, *, image_size: Count = 32) -> Workload:
    """He et al. (2016), section 4.2, with a projection wherever the width changes."""

    def model() -> nn.Module:
        layers: list[nn.Module] = [conv_unit(3, widths[0], bias=False)]
        for before, width in zip(widths[:1] + widths, widths, strict=False):
            layers += [_Block(before, width), *(_Block(width, width) for _ in range(blocks - 1))]
        return _with_head(layers, widths[-1])

    require_size(image_size, minimum=2 ** len(widths))
    return classifier(model, (3, image_size, image_size), _CIFAR_CLASSES, default_batch=128)


def densenet(blocks: list[int], growth: int, *, image_size: Count = 32) -> Workload:
    """DenseNet-BC of Huang et al. (2017), with bottlenecks of twice the growth rate."""

    def model() -> nn.Module:
        width = 2 * growth
        layers: list[nn.Module] = [nn.Conv2d(3, width, 3, padding=1)]
        for index, count in enumerate(blocks):
            if index:
                layers.append(nn.Sequential(*_preactivated(width, width // 2, 1), nn.AvgPool2d(2)))
                width //= 2
            layers += [_DenseLayer(width + i * growth, growth) for i in range(count)]
            width += count * growth
        return _with_head([*layers, nn.BatchNorm2d(width), nn.ReLU()], width)

    require_size(image_size, minimum=2 ** len(blocks))
    return classifier(model, (3, image_size, image_size), _CIFAR_CLASSES, default_batch=128)


def omniglot(width: int, *, image_size: Count = 28) -> Workload:
    """The learner of Finn et al. (2017) with three pooled stages, on one 5-way task."""
    require_size(image_size, minimum=22)
    side = (image_size - 14) // 8  # Three times over: lose two pixels, then halve.

    def model() -> nn.Module:
        layers: list[nn.Module] = []
        for inputs in (1, width, width):
            norm = nn.BatchNorm2d(width, track_running_stats=False)
            layers += [nn.Conv2d(inputs, width, 3), norm, nn.ReLU(inplace=True), nn.MaxPool2d(2)]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(width * side**2, _OMNIGLOT_WAYS))

    return classifier(model, (1, image_size, image_size), _OMNIGLOT_WAYS, _OMNIGLOT_WAYS)


class _Block(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        unit = partial(conv_unit, outputs=width, bias=False)
        same = inputs == width
        self.branch = nn.Sequential(*unit(inputs, stride=1 if same else 2), *unit(width)[:-1])
        self.shortcut = nn.Identity() if same else nn.Conv2d(inputs, width, 1, stride=2)

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu(self.branch(x) + self.shortcut(x))


class _DenseLayer(nn.Module):
    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        bottleneck = _preactivated(inputs, 2 * growth, 1)
        self.branch = nn.Sequential(*bottleneck, *_preactivated(2 * growth, growth, 3))

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.branch(x), x], dim=1)


def _preactivated(inputs: int, outputs: int, kernel: int) -> list[nn.Module]:
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return [nn.BatchNorm2d(inputs), nn.ReLU(), conv]


def _with_head(layers: list[nn.Module], width: int) -> nn.Module:
    head = nn.Linear(width, _CIFAR_CLASSES)
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight)
    return model

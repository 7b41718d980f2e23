"""The actors of three reinforcement learners.

With neither an environment nor a critic, each learns to copy the actions in its batch.
"""

from functools import partial
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock

from steplab.core.workload import Workload
from steplab.zoo.arguments import Count
from steplab.zoo.images import require_size
from steplab.zoo.losses import widened
from steplab.zoo.papers.layers import conv_unit, mlp

_LOG_STD = (-10.0, 2.0)
_PENDULUM_STATE = 3
_FRAME_CHANNELS = 9  # Three colour frames.
_CANVAS_CHANNELS = 9  # The canvas, the target, the step number and two coordinates.
_STROKE_VALUES = 65  # Five strokes of 13.


def soft_actor_critic(hidden: int) -> Workload:
    """Haarnoja et al. (2018), for the pendulum: three observations and one action."""
    return Workload(
        model=partial(mlp, [_PENDULUM_STATE, hidden, hidden, 2]),
        batch=lambda n: (torch.randn(n, _PENDULUM_STATE), _actions(n)),
        loss=_gaussian_loss,
        optimizer=partial(torch.optim.Adam, lr=1e-4),
        default_batch=256,
    )


def drq(filters: int, features: int, hidden: int, *, image_size: Count = 84) -> Workload:
    """Kostrikov et al. (2021), for the cart-pole: stacked frames and one action."""
    require_size(image_size, minimum=15)
    side = (image_size - 1) // 2 - 6

    def model() -> nn.Module:
        layers: list[nn.Module] = [nn.Conv2d(_FRAME_CHANNELS, filters, 3, stride=2), nn.ReLU()]
        for _ in range(3):
            layers += [nn.Conv2d(filters, filters, 3), nn.ReLU()]
        layers += [nn.Flatten(), nn.Linear(filters * side**2, features), nn.LayerNorm(features)]
        encoder = nn.Sequential(*layers, nn.Tanh())
        return nn.Sequential(encoder, mlp([features, hidden, hidden, 2]))

    return Workload(
        model=model,
        batch=lambda n: (torch.rand(n, _FRAME_CHANNELS, image_size, image_size), _actions(n)),
        loss=_gaussian_loss,
        optimizer=partial(torch.optim.Adam, lr=1e-4),
        default_batch=128,
    )


def painter(widths: list[int], *, image_size: Count = 128) -> Workload:
    """Huang et al. (2019): a ResNet-18 that halves the canvas at every stage and gives strokes."""
    require_size(image_size, minimum=2 ** (len(widths) + 2))

    def model() -> nn.Module:
        layers: list[nn.Module] = [conv_unit(_CANVAS_CHANNELS, widths[0], stride=2, bias=False)]
        for inputs, width in pairwise(widths[:1] + widths):
            shortcut = conv_unit(inputs, width, 1, stride=2, bias=False)[:-1]
            layers += [BasicBlock(inputs, width, 2, shortcut), BasicBlock(width, width)]
        head = nn.Linear(widths[-1], _STROKE_VALUES)
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), head, nn.Sigmoid())

    return Workload(
        model=model,
        batch=lambda n: (
            torch.rand(n, _CANVAS_CHANNELS, image_size, image_size),
            torch.rand(n, _STROKE_VALUES),
        ),
        loss=lambda model, batch: F.mse_loss(widened(model(batch[0])), widened(batch[1])),
        default_batch=96,
    )


def _actions(n: int) -> Tensor:
    """Actions as they are before the tanh that bounds them, whose Jacobian is then a constant."""
    return torch.randn(n) / 10


def _gaussian_loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    """The actions' negative log-likelihood, less a constant."""
    observations, actions = batch
    mean, spread = widened(model(observations)).unbind(dim=1)
    low, high = _LOG_STD
    log_std = low + (high - low) * (spread.tanh() + 1) / 2
    return (log_std + ((actions - mean) / log_std.exp()).square() / 2).mean()

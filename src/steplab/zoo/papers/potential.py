"""A network that learns the Lennard-Jones potential from energies and forces."""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steplab.core.workload import Workload
from steplab.zoo.losses import widened

_SIGMA, _DEPTH = 0.5, 4.0
_FORCE_WEIGHT = 0.01 / 9  # TorchBench has 0.01 / 3 on a mean over three axes, two of them zero.


def lennard_jones(hidden: list[int]) -> Workload:
    """Pairs of atoms, between one and two diameters apart."""
    return Workload(
        model=partial(Potential, hidden),
        batch=_pairs,
        loss=_loss,
        optimizer=partial(torch.optim.Adam, lr=1e-3),
        default_batch=1000,
    )


class Potential(nn.Module):
    """Gives the energy and the force at a distance.

    The derivative is carried forward beside the value, so a step needs one backward pass only.
    """

    def __init__(self, hidden: list[int]) -> None:
        super().__init__()
        self.hidden: Any = nn.ModuleList(nn.Linear(*pair) for pair in pairwise([1, *hidden]))
        self.head = nn.Linear(hidden[-1], 1)

    def forward(self, distance: Tensor) -> tuple[Tensor, Tensor]:
        value, slope = distance, torch.ones_like(distance)
        for layer in self.hidden:
            value = layer(value).tanh()
            slope = F.linear(slope, layer.weight) * (1 - value.square())
        return self.head(value), -F.linear(slope, self.head.weight)


def _pairs(n: int) -> tuple[Tensor, Tensor, Tensor]:
    distance = _SIGMA * (1 + torch.rand(n, 1))
    sixth = (_SIGMA / distance) ** 6
    return distance, _DEPTH * (sixth**2 - sixth), _DEPTH * (12 * sixth**2 - 6 * sixth) / distance


def _loss(model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    energy, force = map(widened, model(batch[0]))
    return (energy - batch[1]).square().mean() + _FORCE_WEIGHT * (force - batch[2]).square().mean()

"""The deep autoencoder for collaborative filtering of Kuchaiev and Ginsburg (2017)."""

from functools import partial

import torch
from torch import Tensor, nn

from steplab.core.workload import Workload
from steplab.zoo.losses import widened
from steplab.zoo.papers.layers import mlp


def recommender(items: int, hidden: list[int], rated: int) -> Workload:
    """Rebuilds each user's ratings of up to `rated` items. Zero means unrated."""

    def model() -> nn.Module:
        sizes = [items, *hidden]
        encoder, decoder = (mlp(way, nn.SELU).append(nn.SELU()) for way in (sizes, sizes[::-1]))
        return nn.Sequential(encoder, nn.Dropout(0.8), decoder)

    def batch(n: int) -> Tensor:
        stars = torch.empty(n, rated).random_(1, 6)
        # Added, since a plain scatter may keep either rating of an item that is drawn twice.
        chosen = torch.randint(items, (n, rated))
        return torch.zeros(n, items).scatter_add_(1, chosen, stars).clamp_(max=5)

    return Workload(
        model=model,
        batch=batch,
        loss=_loss,
        optimizer=partial(torch.optim.SGD, lr=0.005, momentum=0.9),
        default_batch=256,
    )


def _loss(model: nn.Module, ratings: Tensor) -> tuple[Tensor, Tensor]:
    rated = ratings != 0
    return ((widened(model(ratings)) - ratings) * rated).square().sum(), rated.sum()

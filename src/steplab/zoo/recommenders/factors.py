"""Recommenders whose tables are small enough for every replica to hold, with dense gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from steplab.core.workload import Workload
from steplab.zoo.arguments import Count
from steplab.zoo.papers.dlrm import click_loss
from steplab.zoo.papers.layers import mlp

_DROPOUT = 0.2


def ncf(
    width: int, hidden: list[int], default_batch: int = 2048, *, users: Count, items: Count
) -> Workload:
    """Predicts whether a user has chosen an item."""
    return _clicks(
        partial(NeuMF, users, items, width, hidden),
        lambda n: (torch.randint(users, (n,)), torch.randint(items, (n,))),
        default_batch,
    )


def deepfm(
    width: int, hidden: list[int], default_batch: int = 2048, *, fields: Count, rows: Count
) -> Workload:
    """Predicts clicks from `fields` categorical features of `rows` values each."""
    return _clicks(
        partial(DeepFM, fields, rows, width, hidden),
        lambda n: (torch.randint(rows, (n, fields)) + rows * torch.arange(fields),),
        default_batch,
    )


def _clicks(
    model: Callable[[], nn.Module], draw: Callable[[int], tuple[Tensor, ...]], default_batch: int
) -> Workload:
    return Workload(
        model=model,
        batch=lambda n: (*draw(n), torch.randint(2, (n,))),
        loss=click_loss,
        optimizer=partial(torch.optim.SGD, lr=0.01),
        default_batch=default_batch,
    )


class NeuMF(nn.Module):
    """He et al. (2017): a product of factors beside an MLP, each on embeddings of its own."""

    def __init__(self, users: int, items: int, width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.user_factors, self.item_factors = _table(users, width), _table(items, width)
        self.user_features, self.item_features = _table(users, width), _table(items, width)
        self.tower = mlp([2 * width, *hidden]).append(nn.ReLU())
        self.head = nn.Linear(width + hidden[-1], 1)

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        product = self.user_factors(user) * self.item_factors(item)
        deep = self.tower(torch.cat([self.user_features(user), self.item_features(item)], dim=1))
        return self.head(torch.cat([product, deep], dim=1)).squeeze(1)


class DeepFM(nn.Module):
    """Guo et al. (2017): a factorisation machine and an MLP on the same embeddings."""

    def __init__(self, fields: int, rows: int, width: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.weights, self.factors = _table(fields * rows, 1), _table(fields * rows, width)
        layers = [
            layer
            for pair in pairwise([fields * width, *hidden])
            for layer in (
                nn.Linear(*pair),
                nn.BatchNorm1d(pair[1]),
                nn.ReLU(),
                nn.Dropout(_DROPOUT),
            )
        ]
        self.deep = nn.Sequential(*layers, nn.Linear(hidden[-1], 1))

    def forward(self, features: Tensor) -> Tensor:
        """`features` is samples × fields, numbered through all the fields."""
        vectors = self.factors(features)
        # The dot products of all pairs, in time linear in the fields.
        pairs = (vectors.sum(1).square() - vectors.square().sum(1)).sum(1) / 2
        return self.weights(features).sum((1, 2)) + pairs + self.deep(vectors.flatten(1)).squeeze(1)


def _table(rows: int, width: int) -> nn.Embedding:
    """torch's unit variance would saturate the logit, which sums hundreds of products."""
    table = nn.Embedding.from_pretrained(torch.empty(rows, width), freeze=False)
    nn.init.uniform_(table.weight, -0.05, 0.05)
    return table

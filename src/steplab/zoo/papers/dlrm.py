"""DLRM (Naumov et al., 2019) in one process: embedding tables, their dot products, and two MLPs."""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steplab.core.workload import Workload
from steplab.zoo.arguments import Count
from steplab.zoo.losses import widened
from steplab.zoo.papers.layers import mlp


def click_through(
    bottom: list[int],
    top: list[int],
    default_batch: int = 2048,
    *,
    tables: Count,
    rows: Count,
    lookups: Count,
) -> Workload:
    """Predicts clicks from dense features and `lookups` rows of each table.

    `bottom` runs from the number of dense features to the width of the tables. `top` leaves out
    its input, which follows from the rest.
    """
    return Workload(
        model=partial(DenseDLRM, bottom, top, [rows] * tables),
        batch=lambda n: (
            torch.rand(n, bottom[0]),
            torch.randint(rows, (n, tables, lookups)),
            torch.randint(2, (n,)),
        ),
        loss=click_loss,
        optimizer=partial(torch.optim.SGD, lr=0.01),
        default_batch=default_batch,
    )


class DenseDLRM(nn.Module):
    """`rows` holds the length of each table. Their gradients are dense."""

    def __init__(self, bottom: Sequence[int], top: Sequence[int], rows: Sequence[int]) -> None:
        super().__init__()
        width = bottom[-1]
        self.bottom = mlp(bottom).append(nn.ReLU())
        self.tables = nn.ModuleList(_table(count, width) for count in rows)
        self.top = mlp([width + len(rows) * (len(rows) + 1) // 2, *top])

    def forward(self, dense: Tensor, indices: Tensor) -> Tensor:
        """The logit of a click. `indices` is samples × tables × lookups."""
        features = self.bottom(dense)
        pooled = [table(indices[:, i]) for i, table in enumerate(self.tables)]
        return self.top(interact(features, pooled)).squeeze(1)


def interact(features: Tensor, pooled: Sequence[Tensor]) -> Tensor:
    """The dense features, followed by the dot product of every two vectors."""
    vectors = torch.stack([features, *pooled], dim=1)
    count = vectors.shape[1]
    first, second = torch.tril_indices(count, count, -1, device=vectors.device)
    return torch.cat([features, (vectors @ vectors.mT)[:, first, second]], dim=1)


def click_loss(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    """Binary cross-entropy, on a batch of the model's inputs followed by the clicks."""
    *inputs, clicks = batch
    logits = widened(model(*inputs))
    return F.binary_cross_entropy_with_logits(logits, clicks.to(logits.dtype))


def _table(rows: int, width: int) -> nn.Module:
    bound = rows**-0.5
    weights = torch.empty(rows, width).uniform_(-bound, bound)
    return nn.EmbeddingBag.from_pretrained(weights, freeze=False, mode="sum")

"""DLRM (Naumov et al., 2019) as it is trained at scale, with sparse gradients.

With several ranks, each embedding table lives on one rank, and every rank has a copy of the MLPs.
"""

from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from steplab.core.sharders import EmbeddingTable
from steplab.core.workload import Workload
from steplab.zoo.arguments import Flag, OptionalCount
from steplab.zoo.losses import widened
from steplab.zoo.papers.dlrm import click_loss, interact
from steplab.zoo.papers.layers import mlp
from steplab.zoo.recommenders.tables import EmbeddingTables


def click_through(
    bottom: list[int],
    top: list[int],
    rows: list[int],
    lookups: int | list[int],
    squared_error: bool = False,
    default_batch: int = 2048,
    *,
    batched: Flag = False,
    max_rows: OptionalCount = None,
) -> Workload:
    """`rows` and `lookups` hold each table's length and pooling.

    `bottom` runs from the number of dense features to the width of the tables. `top` leaves out
    its input, which follows from the rest.
    """
    pooling = [lookups] * len(rows) if isinstance(lookups, int) else lookups
    tables = [
        EmbeddingTable(min(count, max_rows or count), bottom[-1], read)
        for count, read in zip(rows, pooling, strict=True)
    ]

    def batch(n: int) -> tuple[Tensor, Tensor, Tensor]:
        indices = torch.cat([torch.randint(t.rows, (n, t.lookups)) for t in tables], dim=1)
        return torch.rand(n, bottom[0]), indices, torch.randint(2, (n,))

    return Workload(
        model=partial(DLRM, bottom, top, tables, batched),
        batch=batch,
        loss=_squared_error if squared_error else click_loss,
        optimizer=partial(torch.optim.SGD, lr=0.1),
        default_batch=default_batch,
        init=_init,
        parallelize=_parallelize,
    )


class DLRM(nn.Module):
    def __init__(
        self,
        bottom: Sequence[int],
        top: Sequence[int],
        tables: Sequence[EmbeddingTable],
        batched: bool,
    ) -> None:
        super().__init__()
        self.bottom = mlp(bottom).append(nn.ReLU())
        self.tables = EmbeddingTables(tables, batched)
        self.top = mlp([bottom[-1] + len(tables) * (len(tables) + 1) // 2, *top])

    def forward(self, dense: Tensor, indices: Tensor) -> Tensor:
        """The logit of a click. A row of `indices` has one sample's lookups, table after table."""
        # The bottom MLP overlaps the all-to-all of the lookups, in both forward and backward.
        lookups = self.tables.start(indices, dense.dtype)
        features = self.bottom(dense)
        return self.top(interact(features, self.tables.finish(lookups))).squeeze(1)


def _squared_error(model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    dense, indices, clicks = batch
    chances = widened(model(dense, indices)).sigmoid()
    return F.mse_loss(chances, clicks.to(chances.dtype))


def _init(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Linear | EmbeddingTables):
            module.reset_parameters()


def _parallelize(model: DLRM, group: ProcessGroup, sharder: str) -> list[nn.Parameter]:
    model.tables.shard(group, sharder)
    return list(model.tables.parameters())

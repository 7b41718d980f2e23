"""DLRM's embedding tables, whole in one process or each on one rank of a group.

A table has the same name and initial values on any rank. No shape depends on a tensor's values,
so `predict` can record a step on tensors without data.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from steplab.core.sharders import EmbeddingTable, place_tables
from steplab.zoo.recommenders.batched import BatchedLookup
from steplab.zoo.recommenders.exchange import LookupExchange, PendingLookups


class EmbeddingTables(nn.ModuleDict):
    """Holds the tables of this rank, by their number in the whole model. Its methods are not
    compiled, because a compiled graph cannot produce a sparse gradient."""

    def __init__(self, tables: Sequence[EmbeddingTable], batched: bool) -> None:
        super().__init__({str(index): _unfilled(table) for index, table in enumerate(tables)})
        self._tables = self._local = list(tables)
        self._batched = BatchedLookup(tables) if batched else None
        self._exchange: LookupExchange | None = None
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Each table has a random stream of its own, so none depends on the others being here."""
        for name, weight in zip(self, self._weights(), strict=True):
            seed = np.random.SeedSequence([torch.initial_seed(), int(name)]).generate_state(1)[0]
            bound = len(weight) ** -0.5
            weight.uniform_(-bound, bound, generator=torch.Generator().manual_seed(int(seed)))

    def shard(self, group: ProcessGroup, sharder: str) -> None:
        """Drops the tables that the sharder gives to other ranks."""
        places = place_tables(sharder, self._tables, group.size(), torch.initial_seed())
        for index, place in enumerate(places):
            if place != group.rank():
                del self[str(index)]
        self._local = [self._tables[int(name)] for name in self]
        self._batched = BatchedLookup(self._local) if self._batched else None
        self._exchange = LookupExchange(self._tables, places, group)

    @torch.compiler.disable
    def start(self, indices: Tensor, dtype: torch.dtype) -> Sequence[Tensor] | PendingLookups:
        """Starts the lookups of this rank's samples. A rank without tables needs `dtype`."""
        if self._exchange is None:
            return (
                self._look_up_batched(indices).unbind(1)
                if self._batched
                else self._look_up_each(indices)
            )
        wanted = self._exchange.indices(indices)
        if not self._local:
            # It must still take part in the exchange of the gradients.
            shape = (len(wanted), 0, self._tables[0].width)
            pooled = wanted.new_empty(shape, dtype=dtype, requires_grad=True)
        elif self._batched:
            pooled = self._look_up_batched(wanted)
        else:
            pooled = torch.stack(self._look_up_each(wanted), dim=1)
        return self._exchange.send(pooled)

    @torch.compiler.disable
    def finish(self, lookups: Any) -> Sequence[Tensor]:
        """From what `start` returned, each table's samples × width sums."""
        return self._exchange.receive(lookups) if self._exchange else lookups

    def _weights(self) -> list[Any]:
        return [table.weight for table in self.values()]

    def _look_up_each(self, indices: Tensor) -> list[Tensor]:
        columns = indices.split_with_sizes([table.lookups for table in self._local], dim=1)
        return [
            F.embedding_bag(rows, weight, mode="sum", sparse=True)
            for rows, weight in zip(columns, self._weights(), strict=True)
        ]

    def _look_up_batched(self, indices: Tensor) -> Tensor:
        assert self._batched is not None
        return self._batched(indices, self._weights())


def _unfilled(table: EmbeddingTable) -> nn.EmbeddingBag:
    weights = torch.empty(table.rows, table.width)
    return nn.EmbeddingBag.from_pretrained(weights, freeze=False, mode="sum", sparse=True)

"""The all-to-alls between the ranks that have the samples and those that have the tables.

Indices go to the tables, pooled vectors come back, and their gradients go to the tables again.
Every rank must have the same number of samples. The all-to-all in torch.distributed.nn blocks in
both passes; the one here is split in two, so that the bottom MLP can overlap it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from steplab.core.sharders import EmbeddingTable


class _AllToAll:
    """An all-to-all and its reverse. `sent` and `received` count the rows for each rank."""

    def __init__(self, sent: list[int], received: list[int], group: dist.ProcessGroup) -> None:
        self._sent, self._received, self._group = sent, received, group
        self._pending: Any = None

    def start(self, values: Tensor, reverse: bool = False) -> Tensor:
        """Starts the transfer and returns its output, which must not be read before `wait`."""
        sent, received = (self._received, self._sent) if reverse else (self._sent, self._received)
        arriving = values.new_empty(sum(received), *values.shape[1:])
        work = dist.all_to_all_single(
            arriving, values.contiguous(), received, sent, self._group, async_op=True
        )
        self._pending = work, arriving.detach()
        return arriving

    def wait(self) -> Tensor:
        """Waits for the transfer, and returns its output."""
        (work, arrived), self._pending = self._pending, None
        work.wait()
        return arrived


class PendingLookups(NamedTuple):
    """Pooled vectors on their way to this rank."""

    vectors: Tensor
    all_to_all: _AllToAll
    samples: int


class LookupExchange:
    """`places` holds the rank of each table."""

    def __init__(
        self, tables: Sequence[EmbeddingTable], places: Sequence[int], group: dist.ProcessGroup
    ) -> None:
        self._group, self._rank, self._ranks = group, group.rank(), group.size()
        self._lookups = [table.lookups for table in tables]
        held = [[i for i, at in enumerate(places) if at == rank] for rank in range(self._ranks)]
        self._order = [index for indices in held for index in indices]
        self._tables_at = [len(indices) for indices in held]
        self._columns_at = [sum(self._lookups[index] for index in indices) for indices in held]

    def indices(self, indices: Tensor) -> Tensor:
        """Sends each index to its table's rank. Returns all ranks' indices for the local tables."""
        samples, own = len(indices), self._columns_at[self._rank]
        by_table = indices.T.split_with_sizes(self._lookups)
        all_to_all = _AllToAll(self._columns_at, [own] * self._ranks, self._group)
        all_to_all.start(torch.cat([by_table[index] for index in self._order]))
        return (
            all_to_all.wait().view(self._ranks, own, samples).mT.reshape(self._ranks * samples, own)
        )

    def send(self, pooled: Tensor) -> PendingLookups:
        """Starts sending `pooled` back. Its shape is all ranks' samples × local tables × width."""
        samples = len(pooled) // self._ranks
        rows = [samples * count for count in self._tables_at]
        all_to_all = _AllToAll([rows[self._rank]] * self._ranks, rows, self._group)
        return PendingLookups(_Send.apply(pooled.flatten(0, 1), all_to_all), all_to_all, samples)

    def receive(self, pending: PendingLookups) -> list[Tensor]:
        """This rank's samples × width, for each table of the model in turn."""
        vectors, samples = _Receive.apply(pending.vectors, pending.all_to_all), pending.samples
        counts = [count for count in self._tables_at if count]
        parts = vectors.split_with_sizes([samples * count for count in counts])
        arrived = [
            table
            for part, count in zip(parts, counts, strict=True)
            for table in part.unflatten(0, (samples, count)).unbind(1)
        ]
        by_index = dict(zip(self._order, arrived, strict=True))
        return [by_index[index] for index in range(len(arrived))]


class _Send(torch.autograd.Function):
    """With `_Receive`, an all-to-all in two halves, which swap their roles in the backward pass.
    What runs between the two overlaps the transfer in both directions."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, all_to_all: _AllToAll) -> Tensor:
        ctx.all_to_all = all_to_all
        return all_to_all.start(values)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return ctx.all_to_all.wait(), None


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, all_to_all: _AllToAll) -> Tensor:
        ctx.all_to_all = all_to_all
        return all_to_all.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.all_to_all.start(grad, reverse=True)
        return grad, None

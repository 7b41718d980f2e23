"""The all-to-alls between the ranks that have the samples and those that have the tables.

Indices go to the tables, pooled vectors come back, and their gradients go to the tables again.
Every rank must bring the same number of samples.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from steplab.core.sharders import EmbeddingTable


class _Route:
    """One all-to-all and its reverse, by the rows of dimension 0 for and from each rank."""

    def __init__(self, sent: list[int], received: list[int], group: dist.ProcessGroup) -> None:
        self._sent, self._received, self._group = sent, received, group
        self._pending: Any = None

    def start(self, values: Tensor, reverse: bool = False) -> Tensor:
        """What arrives. It must not be read before `wait`."""
        sent, received = (self._received, self._sent) if reverse else (self._sent, self._received)
        arriving = values.new_empty(sum(received), *values.shape[1:])
        work = dist.all_to_all_single(
            arriving, values.contiguous(), received, sent, self._group, async_op=True
        )
        self._pending = work, arriving.detach()
        return arriving

    def wait(self) -> Tensor:
        """What has arrived."""
        (work, arrived), self._pending = self._pending, None
        work.wait()
        return arrived


class InFlight(NamedTuple):
    """Pooled vectors on their way to this rank."""

    vectors: Tensor
    route: _Route
    samples: int


class Exchange:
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
        """From this rank's samples in all tables to all ranks' samples in this rank's tables."""
        samples, own = len(indices), self._columns_at[self._rank]
        by_table = indices.T.split_with_sizes(self._lookups)
        route = _Route(self._columns_at, [own] * self._ranks, self._group)
        route.start(torch.cat([by_table[index] for index in self._order]))
        return route.wait().view(self._ranks, own, samples).mT.reshape(self._ranks * samples, own)

    def send(self, pooled: Tensor) -> InFlight:
        """Starts the way back for `pooled`: all ranks' samples × this rank's tables × width."""
        samples = len(pooled) // self._ranks
        rows = [samples * count for count in self._tables_at]
        route = _Route([rows[self._rank]] * self._ranks, rows, self._group)
        return InFlight(_Send.apply(pooled.flatten(0, 1), route), route, samples)

    def receive(self, flight: InFlight) -> list[Tensor]:
        """This rank's samples × width, for each table of the model in turn."""
        vectors, samples = _Receive.apply(flight.vectors, flight.route), flight.samples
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
    def forward(ctx: Any, values: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        return route.start(values)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> Any:
        return ctx.route.wait(), None


class _Receive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, route: _Route) -> Tensor:
        ctx.route = route
        return route.wait()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        ctx.route.start(grad, reverse=True)
        return grad, None

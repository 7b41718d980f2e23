"""Says which rank holds each index of one dimension of a tensor."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor

from steplab.train.parallel.positions.ranks import ContextRanks

Runs = tuple[tuple[int, int], ...]


@dataclass(frozen=True)
class PositionSplit:
    """A rank stores its indices in their order in the whole tensor."""

    ranks: ContextRanks
    dim: int
    runs: Runs
    """A rank and how many consecutive indices it holds, from the first index to the last. A rank
    has several runs where, for example, batch and length were flattened into one dimension."""

    @classmethod
    def even(cls, ranks: ContextRanks, dim: int, length: int) -> "PositionSplit":
        each, rest = divmod(length, ranks.size)
        return cls(ranks, dim, _merged((rank, each + (rank < rest)) for rank in range(ranks.size)))

    def at(self, dim: int) -> "PositionSplit":
        return self if dim == self.dim else PositionSplit(self.ranks, dim, self.runs)

    def with_runs(self, runs: Iterable[tuple[int, int]]) -> "PositionSplit":
        return PositionSplit(self.ranks, self.dim, _merged(runs))

    @property
    def length(self) -> int:
        return sum(count for _, count in self.runs)

    @property
    def sizes(self) -> list[int]:
        """How many indices each rank holds."""
        sizes = [0] * self.ranks.size
        for rank, count in self.runs:
            sizes[rank] += count
        return sizes

    @property
    def held(self) -> int:
        return self.sizes[self.ranks.rank]

    def local_shape(self, shape: Sequence[int]) -> list[int]:
        return [*shape[: self.dim], self.held, *shape[self.dim + 1 :]]

    def part(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that every rank has."""
        own = [(start, count) for rank, start, count in self._spans() if rank == self.ranks.rank]
        if len(own) <= 1:
            return whole.narrow(self.dim, *(own[0] if own else (0, 0)))
        return self._by_rank(whole)[self.ranks.rank]

    def gather(self, local: Tensor) -> Tensor:
        """The whole tensor, on every rank. In the backward pass this is a reduce-scatter."""
        rows, size = local.movedim(self.dim, 0), self.ranks.size
        arrived = self.ranks.exchange(torch.cat([rows] * size), [len(rows)] * size, self.sizes)
        return self.in_order(arrived).movedim(0, self.dim).contiguous()

    def in_order(self, rows: Tensor) -> Tensor:
        """Rows that are sorted by rank, in the order of the whole tensor."""
        if self._is_sorted():
            return rows
        order = sorted(range(len(self.runs)), key=lambda run: self.runs[run][0])
        pieces = dict(zip(order, rows.split([self.runs[run][1] for run in order]), strict=True))
        return torch.cat([pieces[run] for run in range(len(order))])

    def by_rank(self, rows: Tensor) -> Tensor:
        """The inverse of `in_order`."""
        return rows if self._is_sorted() else torch.cat(self.at(0)._by_rank(rows))

    def sliced(self, index: slice) -> "tuple[PositionSplit, slice] | None":
        """The split of a slice, and the local slice. None if the parts are not slices."""
        start, stop, step = index.indices(self.length)
        if step > 1 and len({rank for rank, _ in self.runs}) < len(self.runs):
            return None
        runs, skipped, kept = [], 0, 0
        for rank, first, count in self._spans():
            begin = max(start, first)
            inside = range(begin + (start - begin) % step, min(stop, first + count), step)
            runs.append((rank, len(inside)))
            if rank == self.ranks.rank:
                skipped += 0 if kept else min(count, inside.start - first)
                kept += len(inside)
        return self.with_runs(runs), slice(skipped, skipped + kept * step, step)

    def locate(self, indices: Tensor) -> tuple["PositionSplit", Tensor, Tensor]:
        """For a vector of indices: the split of what they select, which of them this rank holds,
        and the local indices of those. It waits for the device."""
        holders, counts = torch.tensor(self.runs, device=indices.device).reshape(-1, 2).unbind(1)
        owners = holders.repeat_interleave(counts)
        local = (owners == self.ranks.rank).cumsum(0) - 1
        chosen = owners[indices]
        found, lengths = chosen.unique_consecutive(return_counts=True)
        own = (chosen == self.ranks.rank).nonzero().flatten()
        runs = zip(found.tolist(), lengths.tolist(), strict=True)
        return self.with_runs(runs), own, local[indices[own]]

    def reshaped(self, old: Sequence[int], new: Sequence[int]) -> "PositionSplit | None":
        """The split after a reshape. None if no single dimension decides who holds an element."""
        inner, outer = math.prod(old[self.dim + 1 :]), math.prod(old[: self.dim])
        for dim, size in enumerate(new):
            if size == self.length and math.prod(new[:dim]) == outer:
                return self.at(dim)
        if self.length == 1:
            return None
        if not math.prod(old):
            return self.with_runs(()).at(list(new).index(0))
        if len(self.runs) == 1:
            return self.with_runs([(self.runs[0][0], new[0])]).at(0) if new else None
        cycle = [(rank, count * inner) for rank, count in _shortest_cycle(self.runs)]
        period = sum(count for _, count in cycle)
        for dim, size in enumerate(new):
            stride = math.prod(new[dim + 1 :])
            if size * stride % period == 0 and all(count % stride == 0 for _, count in cycle):
                runs = [(rank, count // stride) for rank, count in cycle]
                return self.with_runs(runs * (size * stride // period)).at(dim)
        return None

    def _spans(self) -> Iterator[tuple[int, int, int]]:
        start = 0
        for rank, count in self.runs:
            yield rank, start, count
            start += count

    def _is_sorted(self) -> bool:
        return list(self.runs) == sorted(self.runs, key=lambda run: run[0])

    def _by_rank(self, whole: Tensor) -> list[Tensor]:
        pieces = whole.split([count for _, count in self.runs], self.dim)
        parts = [[whole.narrow(self.dim, 0, 0)] for _ in range(self.ranks.size)]
        for (rank, _), piece in zip(self.runs, pieces, strict=True):
            parts[rank].append(piece)
        return [torch.cat(part, self.dim) for part in parts]


def _merged(runs: Iterable[tuple[int, int]]) -> Runs:
    neighbours = groupby((run for run in runs if run[1]), key=lambda run: run[0])
    return tuple((rank, sum(count for _, count in same)) for rank, same in neighbours)


def _shortest_cycle(runs: Runs) -> Runs:
    lengths = (n for n in range(1, len(runs) + 1) if len(runs) % n == 0)
    return next(runs[:n] for n in lengths if runs[:n] * (len(runs) // n) == runs)

"""The dp × pp ranks of a step. Consecutive ranks form one replica's pipeline."""

from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from steplab.train.group import timeout

# Process groups own threads and connections, so successive Trainers reuse them.
_groups: WeakKeyDictionary[Any, dict[Any, Any]] = WeakKeyDictionary()


class Mesh:
    """This rank's coordinates and process groups. All ranks must request groups in one order."""

    def __init__(self, dp: int, pp: int) -> None:
        self.dp, self.pp, self.size = dp, pp, dp * pp
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.replica, self.stage = divmod(self.rank, pp)
        self.pipeline = self.among(tuple(range(pp))) if pp > 1 else None
        """The ranks of this replica."""
        self.peers = self.across() if dp > 1 else None
        """The ranks that have the same stages in all replicas."""

    def among(
        self, stages: tuple[int, ...], backend: str | None = None
    ) -> dist.ProcessGroup | None:
        """The group of these stages in this replica. None on a rank that is not one of them."""
        starts = range(0, self.size, self.pp)
        return self._own([[start + stage for stage in stages] for start in starts], backend)

    def across(self, backend: str | None = None) -> dist.ProcessGroup | None:
        """The group of this stage in all replicas. Given a backend, it is separate from `peers`."""
        columns = [list(range(stage, self.size, self.pp)) for stage in range(self.pp)]
        return self._own(columns, backend)

    def across_hosts(self) -> dist.ProcessGroup | None:
        """The same ranks as `peers`, in a group that takes CPU tensors."""
        return self.across(_host_backend())

    def on_any_stage(self, flags: list[bool]) -> list[bool]:
        """The logical OR of each flag over this replica's ranks, computed in host memory."""
        found = torch.tensor(flags, dtype=torch.uint8, device="cpu")
        group = self.among(tuple(range(self.pp)), _host_backend())
        dist.all_reduce(found, dist.ReduceOp.MAX, group=group)
        return found.bool().tolist()

    def sum(self, value: Tensor) -> Tensor:
        """The sum over all ranks."""
        total = value.clone()
        dist.all_reduce(total)
        return total

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value on rank 0, and an empty list elsewhere. Uses host memory only."""
        if self.size == 1:
            return [value]
        values: Any = [None] * self.size if self.rank == 0 else None
        dist.gather_object(value, values, dst=0, group=self._host())
        return values or []

    def exchange(self, value: Any) -> list[Any]:
        """Every rank's value, on every rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self._host())
        return values

    def _host(self) -> dist.ProcessGroup | None:
        return self._own([list(range(self.size))], _host_backend())

    def _own(self, partition: list[list[int]], backend: str | None = None) -> Any:
        if backend is None and len(partition[0]) == self.size:
            return dist.group.WORLD
        known = _groups.setdefault(dist.group.WORLD, {})
        key = (backend, *map(tuple, partition))
        if key not in known:
            made = [(r, dist.new_group(r, timeout=timeout(), backend=backend)) for r in partition]
            known[key] = next((group for ranks, group in made if self.rank in ranks), None)
        return known[key]


def _host_backend() -> str | None:
    return None if dist.get_backend() == "gloo" else "gloo"

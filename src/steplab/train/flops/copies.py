"""Finds the calls that several ranks of one replica all compute, so that each counts once.

Under tp and cp, whatever is not split runs on every rank. Such a call has the same result on each,
bit for bit, while a split one has another. That holds for any plan, so none is consulted.
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from steplab.train.flops.calls import CountedCall, first
from steplab.train.parallel import shards

UNDECIDED = (
    "some layers gave the same result for every token, as with weights of zero or a constant "
    "batch, so FLOP/s takes them to be split over the tp and cp ranks even if they are replicated"
)


class ReplicatedCalls:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._checksums: dict[CountedCall, Tensor] = {}

    def see(self, call: CountedCall, result: Any) -> None:
        values = first(result)
        if shards.is_sharded(values):  # each rank has counted the DTensor's whole shape
            call.copies = values.device_mesh.size()
        elif isinstance(values, Tensor) and values.is_floating_point() and values.numel():
            self._checksums[call] = _checksum(values.detach())

    def finish(self) -> bool:
        """Sets each call's `copies`, and returns whether some could not be decided. All ranks of
        the group must call it."""
        keys = {call: (call.flops, *sums.tolist()) for call, sums in self._checksums.items()}
        everyone: list[Any] = [None] * self._group.size()
        dist.all_gather_object(everyone, set(keys.values()), group=self._group)
        holders = Counter(key for own in everyone for key in own)
        undecided = False
        for call, key in keys.items():
            is_uniform = key[-1]
            call.copies = 1 if is_uniform else holders[key]
            undecided |= bool(is_uniform) and holders[key] > 1 and call.forward is None
        return undecided


def _checksum(values: Tensor) -> Tensor:
    """Three numbers that tell results apart, and whether all rows are equal, in which case the
    parts of a split result may be equal too."""
    rows = values.reshape(-1, values.shape[-1]) if values.ndim else values.reshape(1, 1)
    wide = torch.promote_types(rows.dtype, torch.float32)
    columns = rows.sum(0, dtype=wide)
    is_uniform = (rows == rows[0]).all() if len(rows) > 1 else ~rows.any()
    parts = (columns.sum(), columns.norm(), rows[-1].sum(dtype=wide), is_uniform.to(wide))
    return torch.stack(parts).nan_to_num()


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Atomic additions on a GPU would make the ranks' copies differ in their last bits."""
    enabled = torch.are_deterministic_algorithms_enabled()
    warns = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(True, warn_only=warns or not enabled)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(enabled, warn_only=warns)

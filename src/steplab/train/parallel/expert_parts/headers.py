"""What the ranks of an ep group tell one another before each all-to-all.

A header gives the sizes of the messages. It also says which module a rank is about to call, so
ranks that have taken different paths through the model find that out, and do not hang.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


class CallHeader(NamedTuple):
    module: int
    """The module's number. One past the last stands for the end of the forward pass."""
    micro_batches: int
    """The number in this step."""
    modes: int
    """Whether gradients and autocast are on."""
    may_differ: int
    """Whether this rank could run its experts for a call that only other ranks make."""
    inputs_need_grad: int = 0
    weights_need_grad: int = 0
    rows_dtype: int = 0
    weights_dtype: int = 0
    unused_calls: int = 0
    """At the end of the pass, the number of calls that this rank's loss does not depend on."""


@dataclass(frozen=True)
class GroupHeaders:
    each: list[CallHeader]
    counts: Tensor
    """Each rank's `RoutedRows.counts`, padded with zeros, on the host."""


class HeaderExchange:
    def __init__(self, group: dist.ProcessGroup, device: torch.device, most_experts: int) -> None:
        self.group, self.device = group, device
        self._length = len(CallHeader._fields) + most_experts + 2

    def __call__(self, header: CallHeader, counts: Tensor | None = None) -> GroupHeaders:
        """One all-gather. The host waits for it, since it needs the sizes to allocate memory."""
        fields = len(header)
        padded = [*header, *[0] * (self._length - fields)]
        own = torch.tensor(padded, device="cpu").to(self.device, non_blocking=True)
        if counts is not None:
            own[fields : fields + len(counts)] = counts
        gathered = own.new_empty(self.group.size(), self._length)
        dist.all_gather(list(gathered), own, group=self.group)
        table = gathered.cpu()
        headers = [CallHeader(*row) for row in table[:, :fields].tolist()]
        return GroupHeaders(headers, table[:, fields:])

    def on_any_rank(self, flags: list[bool]) -> list[bool]:
        found = torch.tensor(flags, dtype=torch.uint8, device=self.device)
        dist.all_reduce(found, dist.ReduceOp.MAX, group=self.group)
        return found.bool().tolist()

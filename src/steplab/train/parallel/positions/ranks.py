"""The ranks that share a sample, and their differentiable collectives."""

from dataclasses import dataclass, field
from itertools import count
from typing import Any
from weakref import WeakValueDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from steplab.train.parallel.positions import torch_private

_keys = count()
_in_use: "WeakValueDictionary[int, ContextRanks]" = WeakValueDictionary()


@dataclass(frozen=True, eq=False)
class ContextRanks:
    size: int
    model: nn.Module
    """For the names of modules in a refusal."""
    group: dist.ProcessGroup | None = None
    """None in a trial pass, which acts as the first rank and receives zeros."""
    notes: list[str] = field(default_factory=list)
    """The Trainer's notes for the user."""
    key: int = field(default_factory=_keys.__next__)
    """Stands for this object in a compiler's graph, which can hold only numbers."""

    def __post_init__(self) -> None:
        if self.group is not None:
            _in_use[self.key] = self

    def __deepcopy__(self, memo: Any) -> "ContextRanks":
        return self  # a model's hooks refer to it, and a process group cannot be copied

    @staticmethod
    def with_key(key: int) -> "ContextRanks":
        return _in_use[key]

    @staticmethod
    def latest() -> "ContextRanks":
        """Those of the Trainer that is being built."""
        return _in_use[max(_in_use)]

    @property
    def rank(self) -> int:
        return self.group.rank() if self.group else 0

    def sum(self, part: Tensor) -> Tensor:
        return _SumOverRanks.apply(part, self.group) if self.group else part

    def exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        """An all-to-all, with so many rows to and from each rank."""
        if self.group is None:
            return rows.new_zeros(sum(received), *rows.shape[1:])
        if rows.dtype == torch.bool:
            return self.exchange(rows.to(torch.uint8), sent, received).bool()
        if rows.is_complex():
            return torch.view_as_complex(self.exchange(torch.view_as_real(rows), sent, received))
        return _ExchangeRows.apply(rows, sent, received, self.group)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, part: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return torch_private.all_reduce(part.contiguous(), group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _SumOverRanks.apply(grad, ctx.group), None


class _ExchangeRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup
    ) -> Tensor:
        ctx.back = received, sent, group
        return torch_private.all_to_all(rows.contiguous(), sent, received, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _ExchangeRows.apply(grad, *ctx.back), None, None, None

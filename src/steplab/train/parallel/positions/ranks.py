"""The ranks that share a sample, and their differentiable collectives."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from steplab.train.parallel.positions import torch_private


@dataclass(frozen=True, eq=False)
class ContextRanks:
    size: int
    model: nn.Module
    """For the names of modules in a refusal."""
    group: dist.ProcessGroup | None = None
    """None in a trial pass, which acts as the first rank and receives zeros."""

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

"""A differentiable all-to-all whose backward pass runs on all ranks or on none, in one order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


@dataclass(frozen=True)
class RowSplits:
    group: dist.ProcessGroup
    sent: list[int]
    received: list[int]

    def reversed(self) -> "RowSplits":
        return RowSplits(self.group, self.received, self.sent)


def all_to_all(
    tensors: Sequence[Tensor], splits: RowSplits, differentiated: bool
) -> tuple[Tensor, list[Tensor]]:
    """Returns a handle for `with_backward_of`, and the rows received for each tensor.

    If `differentiated`, it joins the autograd graph even if only other ranks need gradients.
    """
    handle = tensors[0].new_empty(0).requires_grad_(differentiated)
    handle, *received = _RowsAllToAll.apply(splits, handle, *tensors)
    return handle, received


class _RowsAllToAll(torch.autograd.Function):
    """Takes several tensors, since separate nodes might run on some ranks only."""

    @staticmethod
    def forward(ctx: Any, splits: RowSplits, handle: Tensor, *tensors: Tensor) -> Any:
        ctx.splits = splits
        ctx.save_for_backward(handle)
        received = [t.new_empty(sum(splits.received), *t.shape[1:]) for t in tensors]
        for output, tensor in zip(received, tensors, strict=True):
            dist.all_to_all_single(
                output, tensor.contiguous(), splits.received, splits.sent, splits.group
            )
        return handle.clone(), *received

    @staticmethod
    def backward(ctx: Any, _: Tensor, *grads: Tensor) -> Any:
        # Reading a saved tensor makes a checkpoint recompute now if it has not yet, and so repeat
        # its all-to-alls before this one on every rank.
        (_,) = ctx.saved_tensors
        return None, None, *all_to_all(grads, ctx.splits.reversed(), torch.is_grad_enabled())[1]


def depends_on(loss: Tensor, handles: Sequence[Tensor]) -> list[bool]:
    """Whether the loss's backward pass will reach each of these all-to-alls."""
    missing = {handle.grad_fn for handle in handles}
    seen: set[Any] = {None, loss.grad_fn}
    pending = [loss.grad_fn] if loss.grad_fn else []
    while pending and missing:
        node = pending.pop()
        missing.discard(node)
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                pending.append(earlier)
    return [handle.grad_fn not in missing for handle in handles]


def with_backward_of(loss: Tensor, handles: Sequence[Tensor]) -> Tensor:
    """The same loss, whose backward pass also runs these all-to-alls, with zeros as gradients."""
    return loss + torch.cat(list(handles)).sum().to(loss) if handles else loss

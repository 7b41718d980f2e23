"""Weights each micro-batch's loss so that the step's gradient is that of the mean."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor

from steplab.core.errors import InputError
from steplab.train.parallel.replicas import Replicas


def read_loss(result: Any) -> tuple[Tensor, Tensor | None]:
    """What `Workload.loss` returned, as a 0-dim tensor of at least fp32 and its count, if any."""
    pair = isinstance(result, (tuple, list)) and len(result) == 2
    loss = result[0] if pair else result
    if not (isinstance(loss, Tensor) and loss.numel() == 1 and loss.is_floating_point()):
        raise InputError(
            "Workload.loss must return a floating-point scalar tensor or (sum, count), "
            f"not {_describe(loss)}"
        )
    if loss.ndim:
        loss = loss.reshape(())
    if loss.element_size() < 4:
        loss = loss.float()
    return loss, _read_count(result[1], loss) if pair else None


def _read_count(count: Any, loss: Tensor) -> Tensor:
    if isinstance(count, Tensor) and count.numel() == 1:
        return count.detach().reshape(()).to(loss.device, loss.dtype, non_blocking=loss.is_cuda)
    if isinstance(count, Real):
        return loss.new_full((), float(count))
    raise InputError(f"the count in (sum, count) must be one number, not {_describe(count)}")


def _describe(value: Any) -> str:
    if isinstance(value, Tensor):
        return f"a {value.dtype} tensor of shape {tuple(value.shape)}"
    return type(value).__name__


class LossAverage:
    """The running mean of a step's losses, kept on the device.

    A step's total count is known only after its last forward pass. So each `(sum, count)` loss is
    divided by an estimate of that total, which keeps fp16 gradients in range, and the gradients are
    corrected at the end of the step.
    """

    def __init__(self, replicas: Replicas, batch: int) -> None:
        self._replicas, self._batch = replicas, batch
        self.usual_count: Tensor | None = None
        self.begin(1)

    def begin(self, micro_batches: int) -> None:
        """Starts a step."""
        self._micro_batches = micro_batches
        self._sum: Any = None
        self._count: Any = None
        self._divisor: Any = None

    def add(self, loss: Tensor, count: Tensor | None) -> None:
        """Counts one micro-batch."""
        if self._sum is None:
            # Copies, because a compiled graph may reuse its outputs' memory.
            self._sum = loss.detach().clone()
            self._count = None if count is None else count.clone()
        elif (count is None) != (self._count is None):
            raise InputError("Workload.loss must return (sum, count) for every batch or for none")
        else:
            self._sum = self._sum + loss.detach()
            self._count = None if count is None else self._count + count

    def share(self, loss: Tensor) -> Tensor:
        """What to differentiate: the latest micro-batch's part of this replica's mean loss."""
        if self._count is None:
            return loss if self._micro_batches == 1 else loss / self._micro_batches
        if self._divisor is None:
            self._divisor = self._estimate_count()
        return loss / self._divisor

    def _estimate_count(self) -> Tensor:
        """Estimates a replica's total count. It is equal on all, and exact for one micro-batch."""
        first = self._replicas.sum(self._count) / self._replicas.size
        if self._micro_batches == 1:
            return _nonzero(first, 1)
        if self.usual_count is not None:
            first = torch.maximum(first, self.usual_count)
        # Division by a power of two is exact, so the estimate does not affect the final gradient.
        return (_nonzero(first, self._batch) * self._micro_batches).log2().round().exp2()

    def pack(self, device: torch.device) -> Tensor:
        """This step's totals as one tensor, for the pipeline ranks that never see the loss."""
        if self._sum is None:
            return torch.zeros(6, dtype=torch.float64, device=device)
        parts = (self._sum, self._count, self._divisor)
        flags = [self._sum.dtype == torch.float64, *(part is not None for part in parts[1:])]
        values = torch.stack([self._sum if part is None else part for part in parts])
        return torch.cat([values.to(device, torch.float64), torch.tensor(flags, device=device)])

    def unpack(self, packed: Tensor) -> None:
        """Takes over the totals that another rank's `pack` returned. It waits for the device."""
        wide, counted, divided = packed[3:].tolist()
        self._sum, count, divisor = packed[:3].to(torch.float64 if wide else torch.float32)
        self._count, self._divisor = count if counted else None, divisor if divided else None

    def finish(self) -> tuple[Tensor, Tensor | None]:
        """Returns the step's loss, and the factor to multiply its gradients by, if any."""
        size = self._replicas.size
        if self._count is None:
            (total,) = self._replicas.finish([self._sum])
            parts = self._micro_batches * size
            return (total if parts == 1 else total / parts), None
        total, count = self._replicas.finish([self._sum, self._count])
        self.usual_count = count / (self._micro_batches * size)
        count = _nonzero(count, 1)
        exact = self._divisor is None or self._micro_batches == 1
        return total / count, None if exact else self._divisor * size / count


def _nonzero(count: Tensor, fallback: int) -> Tensor:
    return torch.where(count == 0, fallback, count)

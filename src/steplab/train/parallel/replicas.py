"""The interface of data parallelism. `Replicas` itself implements it for a single replica."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

ForwardPass = Callable[[Any], Any]
"""Takes a micro-batch, and returns what the workload's loss does."""


class ModelWithLoss(nn.Module):
    """A model with its loss. Wrappers such as DDP go around this, so that a loss may use its model
    in any way."""

    def __init__(self, model: nn.Module, loss: Any) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, batch: Any) -> Any:
        return self.loss(self.model, batch)


class Replicas:
    """A single replica, which needs no communication."""

    size = 1
    index = 0
    local: frozenset[Tensor] = frozenset()
    """The parameters that only this rank holds."""
    sharded = False
    """Whether any rank has such parameters."""
    cast_by_fsdp: frozenset[Tensor] = frozenset()
    """The sharded parameters that FSDP itself gathers in the precision's `param_dtype`."""
    refuses_other_paths = False
    """Whether it raises when the ranks' passes differ, which a layout then need not check."""

    def __init__(self, objective: ModelWithLoss) -> None:
        self.objective = objective

    def all_passes(self, work: Callable[[], None]) -> None:
        """Runs a pipeline's passes, which use neither `forward` nor `backward` below."""
        work()

    def micro_batch(self, closing: bool) -> AbstractContextManager[Any]:
        """The context for one micro-batch's passes. `closing` is True for a step's last one."""
        return nullcontext()

    def forward(self, batch: Any) -> Any:
        """What the workload's loss returns."""
        return self.objective.forward(batch)

    def backward(self, loss: Tensor, closing: bool) -> None:
        """Accumulates the loss's gradients."""
        if loss.requires_grad:
            loss.backward()

    def finish(self, totals: list[Tensor]) -> list[Tensor]:
        """Averages the gradients, broadcasts replica 0's buffers, and returns `totals` summed."""
        return totals

    def sum(self, value: Tensor) -> Tensor:
        """The sum over the replicas."""
        return value


def sparse_parameters(model: nn.Module) -> set[Tensor]:
    """The embedding tables that ask for sparse gradients."""
    tables = (m for m in model.modules() if isinstance(m, (nn.Embedding, nn.EmbeddingBag)))
    return {table.weight for table in tables if table.sparse}

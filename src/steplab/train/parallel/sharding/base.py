"""What a step does under FSDP, on the stock path and with proxies alike."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from steplab.core.errors import Unsupported
from steplab.train import torch_private
from steplab.train.batches import tensors_in
from steplab.train.parallel import shards
from steplab.train.parallel.data_parallel import SingleAllReduce
from steplab.train.parallel.layout import LayoutInputs
from steplab.train.parallel.replicas import ModelWithLoss
from steplab.train.parallel.sharding.casts import casts_not_saved
from steplab.train.parallel.sharding.units import FsdpUnit

USED_OUTSIDE_BLOCK = (
    "under FSDP a block's weights are gathered only inside its own forward, but this step uses "
    "them elsewhere, or reruns the block in the model's own checkpoint; try shard none, or use "
    "recompute instead of that checkpoint"
)


class ShardedReplicas(SingleAllReduce):
    """Parameters that FSDP2 cannot shard are replicated, and reduced as in `SingleAllReduce`."""

    _max_folded_bytes = 2**14

    def __init__(
        self, objective: ModelWithLoss, inputs: LayoutInputs, units: Sequence[FsdpUnit]
    ) -> None:
        setup, self._device = inputs.setup, inputs.place.device
        inputs.rank_tensors.move_unsharded(self._device)
        super().__init__(objective, setup, inputs.rank_tensors, frozenset())
        self._units = units
        self._shards = [(unit, *named) for unit in units for named in unit.shards.items()]
        weights: list[Tensor] = [weight for *_, weight in self._shards]
        self._flagged = [*self._dense, *weights]
        self._recasts = self._trains and not setup.recompute and setup.compile == "none"
        if inputs.precision.param_dtype:
            self.cast_by_fsdp = frozenset(weights)
        if copies := self._mesh.group("dp_replicate"):
            with torch.no_grad():
                parts = [part for part in map(shards.local_part, weights) if part.numel()]
                torch_private.broadcast_from_first([p for p in parts if type(p) is Tensor], copies)

    def _run_block(self, units: Sequence[FsdpUnit], work: Callable[[], Any]) -> Any:
        """Runs a block's forward pass, once the weights of these units are gathered."""
        if not torch.is_autocast_enabled(self._device.type):
            return work()
        weights = (weight for unit in units for weight in unit.gathered.values())
        try:
            with casts_not_saved(weights) if self._recasts else nullcontext():
                return work()
        finally:
            torch.clear_autocast_cache()  # which would keep every cast until the pass ends

    def _loss(self, batch: Any) -> Any:
        result = self.objective.forward(batch)
        if any(shards.mesh_dims(tensor) - {"tp"} for tensor in tensors_in(result)):
            raise Unsupported(USED_OUTSIDE_BLOCK)
        for unit in self._units:
            unit.follow_changes()
        return result

    @contextmanager
    def micro_batch(self, closing: bool) -> Iterator[None]:
        for unit in self._units:
            unit.begin_pass(closing)
        try:
            yield
        except RuntimeError as error:
            # Under tp or ep, such an error need not come from a weight that is still sharded.
            if "DTensor" not in str(error) or self._mesh.tp * self._mesh.ep > 1:
                raise
            raise Unsupported(USED_OUTSIDE_BLOCK) from error
        for unit in self._units:
            unit.require_reduced()

    def finish(self, totals: list[Tensor]) -> list[Tensor]:
        for unit in self._units:
            unit.module.reshard()  # FSDP2 itself reshards some only after a backward pass
        return super().finish(totals)

    def _reduce_dense(self) -> list[bool]:
        self._average_experts()
        # A sharded weight without a gradient has none on any rank, so its flag does not matter.
        used = [name in unit.used or weight.grad is None for unit, name, weight in self._shards]
        for unit in self._units:
            unit.used.clear()
        return super()._reduce_dense() + used

    def _average_experts(self) -> None:
        """An expert's gradient holds the sum over its ep group, which FSDP's mean leaves out.

        FSDP's own divide factor needs a reduction that gloo lacks, or else is applied twice on a
        mesh of one rank.
        """
        grads = [weight.grad for unit, _, weight in self._shards if unit.holds_experts]
        if parts := [shards.local_part(grad) for grad in grads if grad is not None]:
            torch_private.foreach("div_", parts, self._mesh.ep)

"""Sharded data parallelism on FSDP2: each replica keeps a slice of every weight.

A block's weights are gathered for its forward and for its backward pass. The other weights are
gathered for a whole micro-batch. A pipeline's stages do not call blocks, so with a pipeline all
weights are gathered once per step.

Ranks may call different blocks, as with LayerDrop or routed experts, which would make stock FSDP2
hang. So before each call the ranks agree, in host memory, on the next block, and a rank that does
not need that block still joins its collectives.
"""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard

from steplab.core.errors import Unsupported
from steplab.core.setup import Setup
from steplab.core.workload import Workload
from steplab.train import compiler, torch_private
from steplab.train.batches import Placement, tensors_in
from steplab.train.parallel import fsdp_layout, shards
from steplab.train.parallel.data_parallel import SingleAllReduce
from steplab.train.parallel.fsdp_units import FsdpUnit, Places
from steplab.train.parallel.layout import LayoutInputs
from steplab.train.parallel.mesh import DATA
from steplab.train.parallel.replicas import ModelWithLoss
from steplab.train.rank_tensors import RankTensors

_FAILED = -1
_USED_OUTSIDE_BLOCK = (
    "under FSDP a block's weights are gathered only inside its own forward, but this step uses "
    "them elsewhere, or reruns the block in the model's own checkpoint; try shard none, or use "
    "recompute instead of that checkpoint"
)


class ShardedReplicas(SingleAllReduce):
    """Parameters that FSDP2 cannot shard are replicated, and reduced as in `SingleAllReduce`."""

    def __init__(self, objective: ModelWithLoss, inputs: LayoutInputs) -> None:
        workload, setup, rank_tensors, place = (
            inputs.workload,
            inputs.setup,
            inputs.rank_tensors,
            inputs.place,
        )
        self._device, self._host_group = place.device, rank_tensors.mesh.across("gloo")
        self._tokens: list[Tensor] = []
        self._in_block = self._peer_failed = False
        places = fsdp_layout.shardable(rank_tensors)
        owned = _blocks(workload, setup, rank_tensors, places, place) if setup.pp == 1 else {}
        self._units = [
            FsdpUnit({name: places.pop(name) for name in names}) for names in owned.values()
        ]
        self._root: Any = FsdpUnit(places, self._units)
        self._wrap_blocks(list(owned), setup)
        self._shard(rank_tensors, compiled=setup.compile != "none")
        super().__init__(objective, setup, rank_tensors, frozenset())
        weights = dict(rank_tensors.named_parameters())
        self._shards = [
            (unit, name, weights[name])
            for unit in (self._root, *self._units)
            for name in unit.names
        ]
        self._flagged = [*self._dense, *(weight for *_, weight in self._shards)]

    def _shard(self, rank_tensors: RankTensors, compiled: bool) -> None:
        """Shards one unit at a time, so that the whole model is never on the device."""
        assert rank_tensors.mesh.peers is not None
        mesh = rank_tensors.mesh.device_mesh(DATA)
        for unit in (*self._units, self._root):
            unit.watches_data = not compiled  # torch.compile needs plain parameters
            originals = unit.weights().values()
            for original in originals:
                original.data = original.data.contiguous()  # FSDP2 shards no other layout
            fully_shard(unit, mesh=mesh, reshard_after_forward=unit is not self._root)
            # So that a stale reference fails instead of reading old values.
            for original in originals:
                original.data = original.new_empty(0)
        rank_tensors.move_unsharded(self._device)

    def _wrap_blocks(self, blocks: list[nn.Module], setup: Setup) -> None:
        """Wraps each block's forward in the gathering of its weights.

        Gathering breaks a compiled graph, so blocks are compiled separately, once for each kind.
        """
        compiled: dict[Any, compiler.Loss] = {}
        gate = self._call_block
        if setup.compile != "none":
            gate = torch.compiler.disable(gate)
        for index, block in enumerate(blocks):
            kind = (type(block), *(parameter.shape for parameter in block.parameters()))
            if kind not in compiled:
                compiled[kind] = compiler.compile_loss(_call, setup)
            block.forward = partial(gate, index, partial(compiled[kind], block.forward))

    def _call_block(
        self, index: int, forward: Callable[[Any], Any], /, *args: Any, **keys: Any
    ) -> Any:
        if torch_private.in_backward():  # the model's own checkpoint is recomputing the block
            return forward((args, keys))
        if self._in_block:
            raise Unsupported(_USED_OUTSIDE_BLOCK)
        self._wait_for_turn(index)
        self._in_block = True
        try:
            return self._while_gathered(self._units[index], lambda: forward((args, keys)))
        finally:
            self._in_block = False

    def _wait_for_turn(self, index: int) -> None:
        """Joins the collectives of every lower-numbered block that another rank calls first."""
        while (first := self._agree(index)) != index:
            if first == _FAILED:
                self._peer_failed = True
                raise RuntimeError("the forward pass failed on another replica")
            self._while_gathered(self._units[first], lambda: None)

    def _agree(self, index: int) -> int:
        """The lowest block index that any replica wants to call next."""
        least = torch.tensor(index, device="cpu")
        dist.all_reduce(least, dist.ReduceOp.MIN, group=self._host_group)
        return int(least)

    def _while_gathered(self, unit: FsdpUnit, work: Callable[[], Any]) -> Any:
        """Calls `work` while the unit's weights are gathered."""
        results, with_gradients = [], torch.is_grad_enabled()

        def as_called() -> None:
            with torch.set_grad_enabled(with_gradients):
                results.append(work())

        with torch.set_grad_enabled(self._trains):
            token = torch.zeros((), device=self._device, requires_grad=self._trains)
            self._tokens.append(unit(token, as_called))
        return results[0]

    def micro_batch(self, closing: bool) -> AbstractContextManager[Any]:
        self._tokens = []
        return _explaining_dtensor_errors()

    def forward(self, batch: Any) -> Any:
        return self._while_gathered(self._root, partial(self._forward, batch))

    def _forward(self, batch: Any) -> Any:
        try:
            result = self.objective.forward(batch)
            if any(map(shards.is_sharded, tensors_in(result))):
                raise Unsupported(_USED_OUTSIDE_BLOCK)
        except Exception:
            if self._units and not self._peer_failed:
                self._agree(_FAILED)
            raise
        if self._units:
            self._wait_for_turn(len(self._units))
        return result

    def _require_same_frozen(self) -> None:
        """Each rank sends a gradient for every weight that it trains, so they must all agree."""
        trained = [weight.requires_grad for *_, weight in self._shards]
        counts = torch.tensor(trained, dtype=torch.int32, device="cpu")
        dist.all_reduce(counts, group=self._host_group)
        for (_, name, _), count in zip(self._shards, counts.tolist(), strict=True):
            if 0 < count < self.size:
                raise Unsupported(
                    f"{name} is frozen on some replicas only, which FSDP cannot reduce; freeze "
                    "and unfreeze it on all at once, or try shard none"
                )

    def backward(self, loss: Tensor, closing: bool) -> None:
        if self._shards:
            self._require_same_frozen()
        # Backward starts from a single root. Given several, a GPU's autograd thread starts on the
        # first before the rest are queued, and would not run them in the reverse order of their
        # creation.
        (torch.stack(self._tokens).sum() + loss).backward()

    def all_passes(self, work: Callable[[], None]) -> None:
        self._tokens = []
        self._while_gathered(self._root, work)
        if self._trains:
            torch.autograd.backward(self._tokens)

    def finish(self, totals: list[Tensor]) -> list[Tensor]:
        self._root.reshard()  # FSDP2 itself reshards the root only after a backward pass
        return super().finish(totals)

    def _reduce_dense(self) -> list[bool]:
        # A sharded weight without a gradient has none on any rank, so its flag does not matter.
        used = [name in unit.used or weight.grad is None for unit, name, weight in self._shards]
        for unit in (self._root, *self._units):
            unit.used.clear()
        return super()._reduce_dense() + used


def _call(forward: Callable[..., Any], arguments: Any) -> Any:
    return forward(*arguments[0], **arguments[1])


@contextmanager
def _explaining_dtensor_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if "DTensor" not in str(error):
            raise
        raise Unsupported(_USED_OUTSIDE_BLOCK) from error


def _blocks(
    workload: Workload,
    setup: Setup,
    rank_tensors: RankTensors,
    places: dict[str, Places],
    place: Placement,
) -> dict[nn.Module, list[str]]:
    """The blocks that can be gathered separately, with their parameters, from a small CPU pass."""
    owned = fsdp_layout.own_parameters(rank_tensors.model, places)
    if not owned:
        return {}
    on_host = Placement(torch.device("cpu"), place.dtype, place.channels_last)
    try:
        batch = on_host(workload.batch(min(setup.batch or 2, 2)))
        used_outside = fsdp_layout.used_outside_blocks(
            ModelWithLoss(rank_tensors.model, workload.loss), owned, batch
        )
    except Exception as error:  # an error in the workload recurs in the first step
        warnings.warn(
            "FSDP gathers all weights at once, which needs more memory, because the trial pass "
            f"that finds the blocks (on the CPU, without gradients) failed: {error}",
            stacklevel=2,
        )
        used_outside = set(places)
    used_outside = set().union(*rank_tensors.mesh.exchange(used_outside))
    kept = {block: [n for n in names if n not in used_outside] for block, names in owned.items()}
    return {block: names for block, names in kept.items() if names}

"""The passes of a step on a pipeline, and the communication between stages before and after."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import compress
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from steplab.core.errors import Unsupported
from steplab.train import torch_private
from steplab.train.gradient_hooks import has_hooks
from steplab.train.losses import LossAverage
from steplab.train.parallel import shards
from steplab.train.parallel.gradient_sums import sum_gradients
from steplab.train.parallel.replicas import Replicas
from steplab.train.parallel.same_data import SameData
from steplab.train.passes import PrepareLoss
from steplab.train.rank_tensors import RankTensors
from steplab.train.rng import forked_rng

if TYPE_CHECKING:
    from steplab.train.pipeline.runner import Pipeline


class PipelinePasses:
    """Broadcasts the loss from the last stage, and sums the gradients of shared weights."""

    def __init__(
        self,
        pipeline: "Pipeline",
        rank_tensors: RankTensors,
        replicas: Replicas,
        average: LossAverage,
        device: torch.device,
    ) -> None:
        self._pipeline, self._replicas, self._average = pipeline, replicas, average
        self._mesh, self._device = rank_tensors.mesh, device
        self._same_data = SameData(self._mesh)
        self._weights = dict(rank_tensors.model.named_parameters())
        self._trained = {name: p.requires_grad for name, p in self._weights.items()}
        self._shared = _by_holders(rank_tensors, self._weights.items())
        alone = (self._mesh.stage,) if pipeline.plan.loops == 1 else ()
        self._own = {name for name in self._weights if rank_tensors.holders(name) == alone}
        """The weights that only this rank uses, if it has a single stage."""
        _equalize_copies(rank_tensors)

    def run(self, micro_batches: Sequence[Any], prepare_loss: PrepareLoss, step: int) -> None:
        self._sync_script_changes()
        rng: AbstractContextManager[None] = nullcontext()
        if not self._pipeline.shares_rng_state:
            micro_batches = [micro_batches[index] for index in range(len(micro_batches))]
            self._same_data.require(micro_batches)
            # Stages draw different amounts of random numbers. They use separate streams, so that
            # the script's own shuffling stays the same on every rank.
            rng = forked_rng(self._device, self._mesh.stage, step)
        with rng:
            self._replicas.all_passes(
                lambda: self._pipeline.run(micro_batches, prepare_loss, self._agree)
            )
        if self._pipeline.ran_python:
            self._refuse_uneven_freezing()
        totals = self._average.pack(self._device)
        dist.broadcast(totals, group=self._mesh.pipeline, group_src=self._mesh.pp - 1)
        if not self._pipeline.is_last:
            self._average.unpack(totals)

    def _sync_script_changes(self) -> None:
        """Tells all ranks of weights that the script has frozen, unfrozen or hooked.

        All ranks must record the same pass, but a script that goes through `trainer.parameters()`
        changes a weight only on the ranks that hold it.
        """
        weights = self._weights
        changed = [weight.requires_grad != self._trained[name] for name, weight in weights.items()]
        flags = self._mesh.on_any_stage([*changed, *map(has_hooks, weights.values())])
        for name in compress(weights, flags):
            self._trained[name] = not self._trained[name]
            weights[name].requires_grad_(self._trained[name])
        self._pipeline.note_hooks(set(compress(weights, flags[len(weights) :])))

    def _agree(self, text: str) -> bool:
        """Whether all ranks of this pipeline passed the same text, judged by its checksum."""
        checksum = zlib.crc32(text.encode())
        bits = [bool(checksum >> place & 1) for place in range(32)]
        both = [*bits, *(not bit for bit in bits)]
        return self._mesh.on_any_stage(both) == both

    def _refuse_uneven_freezing(self) -> None:
        """Other stages are at other micro-batches, so they would apply the change at the wrong
        time."""
        changed = [
            weight.requires_grad != self._trained[name] and name not in self._own
            for name, weight in self._weights.items()
        ]
        for name in compress(self._weights, self._mesh.on_any_stage(changed)):
            raise Unsupported(
                f"the loss freezes or unfreezes {name}, which another stage may use; do that "
                "between steps, or try dp or loops 1"
            )

    @torch.no_grad()
    def finish(self) -> None:
        # This comes after the average over replicas, which may round differently on each stage.
        for group, weights in self._shared:
            trained = [weight for weight in weights if weight.requires_grad]
            sum_gradients(trained, group, shards.local_part(weights[0]).device)


@torch.no_grad()
def _equalize_copies(rank_tensors: RankTensors) -> None:
    """Broadcasts shared weights, in case they came from an RNG that steplab does not seed."""
    for group, weights in _by_holders(rank_tensors, rank_tensors.model.named_parameters()):
        parts = [shards.local_part(weight) for weight in weights if not weight.is_sparse]
        torch_private.broadcast_from_first([part for part in parts if part.numel()], group)


def _by_holders(
    rank_tensors: RankTensors, named: Iterable[tuple[str, Tensor]]
) -> list[tuple[dist.ProcessGroup, list[Tensor]]]:
    """The weights that this rank shares with other stages, by the process group that holds them."""
    by_holders: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
    for name, parameter in named:
        if len(holders := rank_tensors.holders(name)) > 1:
            by_holders[holders].append(parameter)
    groups = [
        (rank_tensors.mesh.among(holders), weights) for holders, weights in by_holders.items()
    ]
    return [(group, weights) for group, weights in groups if group is not None]

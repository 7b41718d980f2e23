"""The passes of a step on a pipeline, and what its stages must tell one another afterwards."""

from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from steplab.train import shards
from steplab.train.gradient_sums import sum_gradients
from steplab.train.holdings import Holdings
from steplab.train.losses import Average
from steplab.train.passes import Share
from steplab.train.replicas import Replicas

if TYPE_CHECKING:
    from steplab.train.pipeline.runner import Pipeline


class Staged:
    """Only the last stage sees the losses, and a shared weight gets a gradient on each holder."""

    def __init__(
        self,
        pipeline: "Pipeline",
        holdings: Holdings,
        replicas: Replicas,
        average: Average,
        device: torch.device,
    ) -> None:
        self._pipeline, self._replicas, self._average = pipeline, replicas, average
        self._mesh, self._device = holdings.mesh, device
        self._shared = _shared_weights(holdings)

    def run(self, micro_batches: Sequence[Any], share: Share) -> None:
        self._replicas.all_passes(lambda: self._pipeline.run(micro_batches, share))
        tally = self._average.tally(self._device)
        dist.broadcast(tally, group=self._mesh.pipeline, group_src=self._mesh.pp - 1)
        if not self._pipeline.is_last:
            self._average.adopt(tally)

    @torch.no_grad()
    def finish(self) -> None:
        # Last, because replicas may round one weight's mean differently on different stages.
        for group, weights in self._shared:
            sum_gradients(weights, group, shards.own_part(weights[0]).device)


def _shared_weights(holdings: Holdings) -> list[tuple[dist.ProcessGroup, list[Tensor]]]:
    """This rank's trained weights that other stages hold too, by the group of their holders."""
    by_holders: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
    for name, parameter in holdings.model.named_parameters():
        if parameter.requires_grad and len(holders := holdings.holders(name)) > 1:
            by_holders[holders].append(parameter)
    groups = [(holdings.mesh.among(holders), weights) for holders, weights in by_holders.items()]
    return [(group, weights) for group, weights in groups if group is not None]

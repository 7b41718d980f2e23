"""Checks that a layout starts from the weights that the workload builds.

The reference starts each step from the setup's weights. So it would not notice weights that were
scrambled on their way into the shards, as when a fused weight is split wrongly.
"""

import torch
import torch.distributed as dist
from torch import nn

from steplab.check.measurements import TensorError
from steplab.check.worker.steps import NamedTensors
from steplab.core.workload import Workload
from steplab.train.parallel.same_data import checksum


class InitialWeights:
    """Every rank creates it at the same time, from its own unsplit model."""

    def __init__(self, model: nn.Module) -> None:
        own = {name: checksum(weight) for name, weight in model.named_parameters()}
        everyone = [own] * dist.get_world_size()
        dist.all_gather_object(everyone, own)
        self._checksums = {
            name: found
            for name, found in own.items()
            if all(each.get(name) == found for each in everyone)
        }

    def errors(self, workload: Workload, start: NamedTensors) -> list[TensorError]:
        """Weights that do not follow from the seed are left out."""
        suspects = [
            name
            for name, expected in self._checksums.items()
            if name in start and checksum(start[name]) != expected
        ]
        built = dict(workload.model().named_parameters()) if suspects else {}
        return [
            TensorError(
                kind="weight",
                name=name,
                step=1,
                elements=start[name].numel(),
                scale=0.0,
                defect="different from the one that the workload built",
            )
            for name in suspects
            if checksum(built[name]) == self._checksums[name]
            and not torch.equal(built[name].to(start[name]).to_dense(), start[name].to_dense())
        ]

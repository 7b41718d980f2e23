"""The meshes and arguments that `fully_shard` gets under zero2, fsdp and hsdp."""

from collections.abc import Collection
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Shard

from steplab.train.parallel import shards
from steplab.train.parallel.layout import LayoutInputs
from steplab.train.parallel.sharding import torch_private

SHARDED_OVER = ("dp_shard", "ep", "cp")
_EXPERTS_SHARDED_OVER = ("dp_shard", "cp")


def is_expert(weight: Tensor) -> bool:
    """Whether expert parallelism has spread it. Ask before FSDP has sharded it."""
    return "ep" in shards.mesh_dims(weight)


class ShardingPolicy:
    def __init__(self, inputs: LayoutInputs) -> None:
        setup, self._mesh = inputs.setup, inputs.rank_tensors.mesh
        self.hybrid = self._mesh.width("dp_replicate") > 1
        self.reshards_blocks = setup.shard != "zero2"
        self.param_dtype = inputs.precision.param_dtype
        self.compiled = setup.compile != "none"
        self.grad_dtype = torch.float32 if self.param_dtype and setup.pp > 1 else None
        """A pipeline accumulates all micro-batches on the gathered weights, so not in 16 bits."""
        # A block's inputs keep their dtype, as they do without FSDP.
        self._precision = MixedPrecisionPolicy(
            self.param_dtype, torch.float32 if self.param_dtype else None, cast_forward_inputs=False
        )

    def shard(self, module: Any, weights: Collection[Tensor], is_root: bool) -> None:
        """Shards these weights of the module, which are all experts or none, and no others."""
        dims = _EXPERTS_SHARDED_OVER if any(map(is_expert, weights)) else SHARDED_OVER
        fully_shard(
            module,
            mesh=self._mesh.device_mesh(*["dp_replicate"] * self.hybrid, dims),
            reshard_after_forward=self.reshards_blocks and not is_root,
            shard_placement_fn=partial(_placement, self._mesh.width(*dims)),
            mp_policy=self._precision,
            ignored_params=set(module.parameters()) - set(weights),
        )
        if self.hybrid and dist.get_backend() == "gloo":  # whose all-reduce cannot average
            module.set_force_sum_reduction_for_comms(True)


def _placement(ranks: int, weight: nn.Parameter) -> Shard:
    """The first dimension that divides. If none does, FSDP pads dimension 0."""
    values = torch_private.dtensor_values(weight)
    if hasattr(values, "fsdp_pre_all_gather"):  # it gathers itself, by rows
        return Shard(0)
    return Shard(next((dim for dim, size in enumerate(values.shape) if size % ranks == 0), 0))

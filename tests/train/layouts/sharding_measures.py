"""Hand-written loops on torch's own parts, and the counts and sizes to hold a Trainer against."""

from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

_KINDS = {
    "allgather": "all-gather",
    "reducescatter": "reduce-scatter",
    "allreduce": "all-reduce",
    "alltoall": "all-to-all",
    "broadcast": "broadcast",
    "barrier": "barrier",
}


class _Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented  # it comes back as operators on local tensors
        if "c10d" in func.namespace:
            name = func.__name__.replace("_", "")
            self.counts.update(kind for word, kind in _KINDS.items() if word in name)
        return func(*args, **(kwargs or {}))


def collectives_of(step):
    with _Collectives() as seen:
        step()
    return dict(seen.counts)


def fully_shard_by_hand(model, blocks, shard, device_type="cpu", shard_size=None):
    ranks = dist.get_world_size()
    shape = (ranks // shard_size, shard_size) if shard == "hsdp" else (ranks,)
    mesh = init_device_mesh(device_type, shape, mesh_dim_names=("outer", "inner")[-len(shape) :])
    for block in blocks:
        fully_shard(block, mesh=mesh, reshard_after_forward=shard != "zero2")
    fully_shard(model, mesh=mesh)
    if shard == "hsdp" and dist.get_backend() == "gloo":
        for module in (*blocks, model):
            module.set_force_sum_reduction_for_comms(True)


def loop_by_hand(model, optimizer, loss, micro_batches, replicas):
    """A step that returns the mean loss of all replicas, as `Trainer.step` does."""

    def step():
        optimizer.zero_grad()
        total = 0
        for batch in micro_batches:
            if hasattr(model, "set_requires_all_reduce"):
                model.set_requires_all_reduce(batch is micro_batches[-1])
            share = loss(model, batch) / len(micro_batches)
            share.backward()
            total = total + share.detach()
        optimizer.step()
        if replicas > 1:
            dist.all_reduce(total)
        return total / replicas

    return step


def held_bytes(trainer):
    """The memory behind this rank's weights, gradients and optimizer state, padding included."""
    weights = list(trainer.parameters())
    state = [value for own in trainer.optimizer.state.values() for value in own.values()]
    parts = {"weights": weights, "gradients": [w.grad for w in weights], "optimizer": state}
    return {name: _bytes(tensors) for name, tensors in parts.items()}


def _bytes(tensors):
    with torch.no_grad():
        local = [t.to_local() if isinstance(t, DTensor) else t for t in tensors]
    storages = [t.untyped_storage() for t in local if isinstance(t, torch.Tensor)]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def arithmetic(trainer):
    """The same for fp32 weights and AdamW, if the layout divided every weight evenly."""
    setup = trainer.setup
    whole, sharing = 4 * trainer.parameter_count / setup.tp, setup.shard_size or setup.dp
    own = whole / sharing if setup.shards_weights else whole
    state = 2 * whole / (1 if setup.shard == "none" else sharing)
    return {"weights": own, "gradients": own, "optimizer": state}

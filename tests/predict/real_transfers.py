"""Under torchrun: prints the large collectives of the Trainer's third step, for several setups."""

import json

import torch
import torch.distributed as dist
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import steplab

LARGE = 1000
SETUPS = [
    {"accum": 2},
    {"bucket_mb": 0.7},
    {"allreduce": "single"},
    {"shard": "fsdp", "accum": 2},
]
_KINDS = {
    "allreduce_": "all_reduce",
    "_allgather_base_": "all_gather",
    "_reduce_scatter_base_": "reduce_scatter",
    "broadcast_": "broadcast",
}


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.unused = nn.Linear(301, 50), nn.Linear(40, 40)
        self.register_buffer("table", torch.zeros(5000))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(301, 400), nn.LayerNorm(400), nn.Linear(400, 301))
            for _ in range(3)
        )

    def forward(self, x):
        # As after an embedding. FSDP would otherwise reduce the first block after the root.
        x = x.detach().requires_grad_()
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


WORKLOAD = steplab.Workload(Net, lambda n: torch.randn(n, 301), lambda m, x: m(x).square().mean())


class Transfers(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            lists = (each if isinstance(each, list) else [each] for each in args)
            size = max(t.nbytes for each in lists for t in each if isinstance(t, torch.Tensor))
            self.seen += [(_KINDS[func._opname], size)] * (size > LARGE)
        return func(*args, **(kwargs or {}))


def third_step(keys):
    trainer = steplab.Trainer(WORKLOAD, dp=2, batch=4, device="cpu", **keys)
    batch = WORKLOAD.batch(4 * keys.get("accum", 1))
    trainer.step(batch)
    trainer.step(batch)
    with Transfers() as transfers:
        trainer.step(batch)
    return transfers.seen


if __name__ == "__main__":
    found = [third_step(keys) for keys in SETUPS]
    if dist.get_rank() == 0:
        print(json.dumps(found))

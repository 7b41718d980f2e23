"""Models whose forward pass changes its own weights, or their attributes.

Under torchrun on two ranks, it writes each case's outcome to FOLDER/RANK.
"""

import json
import os
import sys
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from steplab import Trainer, Unsupported, Workload


def through_data(layer, x):
    layer.weight.data.mul_(0.9)
    return layer(x)


def under_no_grad(layer, x):
    with torch.no_grad():
        layer.weight.mul_(0.9)
    return layer(x)


def by_assignment(layer, x):
    layer.weight.data = layer.weight.data * 0.9
    return layer(x)


def after_a_branch(layer, x):
    return through_data(layer, x if x.sum() > 0 else -x)


def in_a_checkpoint(layer, x):
    return checkpoint(through_data, layer, x, use_reentrant=False)


def bias_only(layer, x):
    """The backward pass does not read a bias."""
    layer.bias.data.mul_(0.9)
    return layer(x)


def codebook(layer, x):
    """The product saves the weight, but no gradient passes through `argmax`."""
    codes = layer.weight[(x @ layer.weight.T).argmax(1)].detach()
    layer.weight.data.mul_(0.9)
    return x + codes + layer.bias


def counter(layer, x):
    layer.weight.calls = getattr(layer.weight, "calls", 0) + 1
    return layer(x * layer.weight.calls / 4)


class Block(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.layer, self.habit = nn.Linear(4, 4), habit

    def forward(self, x):
        return self.habit(self.layer, x).tanh()


def workload(habit):
    return Workload(
        lambda: nn.Sequential(nn.Linear(4, 4), *(Block(habit) for _ in range(3))),
        lambda n: torch.randn(n, 4),
        lambda model, x: model(x).square().mean(),
        lambda parameters: torch.optim.SGD(parameters, lr=0.5),
    )


def error_of(habit, **keys):
    """The largest difference from a plain loop after two steps. Replicas get the same data."""
    work = workload(habit)
    trainer = Trainer(work, batch=2, accum=2, device="cpu", **keys)
    torch.manual_seed(trainer.setup.seed)
    model = work.model()
    optimizer = work.optimizer(model.parameters())
    for batch in [work.batch(4) for _ in range(2)]:
        trainer.step(batch)
        optimizer.zero_grad()
        for part in batch.split(2):
            (work.loss(model, part) / 2).backward()
        optimizer.step()
    expected = model.state_dict()
    return max(float((v - expected[k]).abs().max()) for k, v in trainer.state_dict().items())


def outcome_of(habit, **keys):
    try:
        return error_of(habit, **keys)
    except Unsupported as error:
        return str(error)


if __name__ == "__main__":
    pipeline = {"pp": 2, "schedule": "gpipe", "cuts": "2"}
    habits = (through_data, under_no_grad, bias_only, codebook)
    outcomes = {habit.__name__: outcome_of(habit, **pipeline) for habit in habits}
    outcomes["counter"] = outcome_of(counter, dp=2, shard="fsdp", recompute=True)
    Path(sys.argv[1], os.environ["RANK"]).write_text(json.dumps(outcomes))

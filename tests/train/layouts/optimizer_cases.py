"""Workloads whose optimizers ask more of a layout than SGD does."""

import dataclasses
from functools import partial

import layout_models
import torch
from torch import nn

import steplab
from steplab.train.lamb import Lamb

# With a tiny epsilon, Adam would turn rounding noise in a gradient near zero into a full step.
adamw = partial(torch.optim.AdamW, lr=0.01, eps=1e-3)


class Normalized(torch.optim.Optimizer):
    """Not elementwise: it reads each gradient's norm on the host, and pools the weights' norms."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            weights = group["params"]
            size = torch.stack(torch._foreach_norm(weights)).mean()
            for weight in weights:
                direction = weight.grad / (weight.grad.norm().item() + 1e-3)
                weight.data = weight - group["lr"] * size * direction


def by_name(model):
    """Four kernels, a weight in two optimizers, and one optimizer with a single weight."""
    named = list(model.named_parameters())
    vectors = [(name, p) for name, p in named if p.ndim == 1]
    matrices = [p for _, p in named if p.ndim > 1]
    return [
        adamw([{"params": matrices[::3]}, {"params": [p for _, p in vectors[::2]]}], foreach=True),
        adamw([*matrices[1::3], *(p for _, p in vectors[1::2])], fused=True),
        Lamb([*matrices[2::3], vectors[0][1]], lr=0.01, eps=1e-3),
        torch.optim.Adagrad(named[-1:], lr=0.01, eps=1e-3),
    ]


def normalized(model):
    return Normalized(model.parameters())


def with_optimizers(optimizers, model="plain", **fields):
    workload = layout_models.workload(model)
    return dataclasses.replace(workload, optimizer=None, optimizers=optimizers, **fields)


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


class OddShapes(nn.Module):
    """One table is most of the model, and few dimensions divide by 2, 3 or 4."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(1001, 12), nn.Conv2d(3, 5, 2)
        self.wide, self.norm = nn.Linear(5, 1), nn.GroupNorm(1, 5)
        self.gain, self.unused = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.ones(7))

    def forward(self, ids):
        x = self.norm(self.mix(self.table(ids).view(-1, 3, 4, 4)))
        return self.wide(x.mean((2, 3))) * self.gain


def odd_shapes(optimizer=adamw, **fields):
    return steplab.Workload(
        **{
            "model": OddShapes,
            "batch": lambda n: torch.randint(1001, (n, 4)),
            "loss": lambda model, ids: (model(ids).float() - 1).square().mean(),
            "optimizer": optimizer,
        }
        | fields
    )


def take_steps(trainer, first, count):
    """The same four micro-batches in each step, however many replicas share them."""
    for step in range(first, first + count):
        with torch.random.fork_rng():
            torch.manual_seed(step)
            batches = [trainer.workload.batch(2) for _ in range(4)]
        loss = trainer.step(micro_batches=batches[trainer.replica :: trainer.setup.dp])
    return loss.item()


def build(workload, **keys):
    return steplab.Trainer(workload, device="cpu", batch=2, accum=4 // keys.get("dp", 1), **keys)

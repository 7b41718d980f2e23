"""Small models and helpers for the tests of precisions, recomputation and attention kernels."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

import steplab


def regression(build, width=16, lr=0.1, length=None):
    shape = (width,) if length is None else (length, width)
    return steplab.Workload(
        model=build,
        batch=lambda n: torch.randn(n, *shape),
        loss=lambda model, x: (model(x).float() - 1).square().mean(),
        optimizer=lambda weights: torch.optim.SGD(weights, lr=lr),
        default_batch=4,
    )


def mlp():
    layers = [nn.Linear(16, 32), nn.ReLU(inplace=True), nn.Linear(32, 32, bias=False)]
    return nn.Sequential(*layers, nn.ReLU(inplace=True), nn.Linear(32, 16))


class Calls(nn.Module):
    """A linear layer inside a function of the test's: `function(layer, x)`."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(16, 16), function

    def forward(self, x):
        return self.function(self.layer, x)


def attends(dropout=0.0):
    def function(layer, x):
        heads = layer(x)[:, None]
        return F.scaled_dot_product_attention(heads, heads, heads, dropout_p=dropout)

    return regression(lambda: Calls(function), length=8)


def after_steps(workload, steps=2, **keys):
    """The trainer after some steps, and its last gradients."""
    trainer = steplab.Trainer(workload, **{"device": "cpu", "batch": 2, "accum": 2} | keys)
    torch.manual_seed(1)
    for _ in range(steps):
        trainer.step(workload.batch(trainer.setup.batch * trainer.setup.accum))
    return trainer, {name: grad.clone() for name, grad in trainer.whole_gradients()}


def gradients_by_hand(model, loss, micro_batches):
    """Runs a bf16 copy of the model, and averages its gradients in fp32."""
    half, sums = copy.deepcopy(model), {}
    for weight in half.parameters():
        weight.data = weight.data.bfloat16()
    for batch in micro_batches:
        half.zero_grad()
        (loss(half, batch) / len(micro_batches)).backward()
        for name, weight in half.named_parameters():
            if weight.grad is not None:
                sums[name] = sums.get(name, 0) + weight.grad.to_dense().float()
    return sums


def distance(found, expected):
    error = sum((found[name] - expected[name]).square().sum() for name in found)
    return (error / sum(expected[name].square().sum() for name in found)).sqrt().item()

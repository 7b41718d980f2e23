"""Small workloads, and the hand-written loop that a Trainer must agree with."""

import dataclasses

import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import steplab


def sgd(params):
    # Unlike Adam, it shows a gradient of the wrong size.
    return torch.optim.SGD(params, lr=0.1, momentum=0.9)


def classifier(**changes):
    workload = steplab.Workload(
        model=lambda: nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3)),
        batch=lambda n: {"x": torch.randn(n, 6), "y": torch.randint(3, (n,))},
        loss=lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"]),
        optimizer=sgd,
    )
    return dataclasses.replace(workload, **changes)


class Tagger(nn.Module):
    def __init__(self, sparse=False, tied=True):
        super().__init__()
        self.embed = nn.Embedding(11, 8, sparse=sparse)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(3))
        self.head = nn.Linear(8, 11)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = x + block(x)
        return x


def padded(n):
    lengths = torch.randint(0, 10, (n, 1))
    labels = torch.randint(11, (n, 9)).masked_fill(torch.arange(9) >= lengths, -100)
    return torch.randint(11, (n, 9)), labels


def token_loss(model, batch):
    tokens, labels = batch
    logits = model.head(model(tokens)).flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten(), reduction="sum"), (labels != -100).sum()


def tagger(**changes):
    return dataclasses.replace(steplab.Workload(Tagger, padded, token_loss, sgd), **changes)


def batches(workload, samples, steps=3):
    torch.manual_seed(123)
    return [workload.batch(samples) for _ in range(steps)]


def by_hand(workload, data, clip_norm=None):
    """The model and the losses after one step on each whole batch."""
    torch.manual_seed(0)
    model = workload.model()
    optimizer = workload.optimizer(list(model.parameters()))
    losses = []
    for batch in data:
        optimizer.zero_grad()
        loss = workload.loss(model, batch)
        if isinstance(loss, tuple):
            loss = loss[0] / loss[1]
        loss.backward()
        for parameter in model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_dense()
        if clip_norm:
            nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        optimizer.step()
        losses.append(loss.detach())
    return model, losses


def gradients(model):
    return {
        name: None if p.grad is None else p.grad.to_dense().float()
        for name, p in model.named_parameters()
    }


def assert_same_training(trainer, losses, model, expected_losses, tolerance=1e-5):
    close = {"rtol": tolerance, "atol": tolerance, "check_dtype": False}
    assert_close(losses, expected_losses, **close)
    assert_close(gradients(trainer.model), gradients(model), **close)
    assert_close(trainer.state_dict(), model.state_dict(), **close)

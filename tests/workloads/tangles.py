"""Models that are hard to split into stages, each in its own way. `tangle(name)` builds one."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import steplab

WIDTH = 8
SCALE = {"loss": 1.0}


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -0.5 * grad


reverse = Reversed.apply  # bound before anything could patch the class


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return self.left(x) if x[0, 0] > x[1, 0] else self.right(x).tanh()


class Experts(Branch):
    def forward(self, x):
        out, first = torch.zeros_like(x), x[:, 0] > x[:, 1]
        out[first], out[~first] = self.left(x[first]), self.right(x[~first])
        return out


class Counter(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * (1 + random.random() + np.random.rand()) / self.calls


class Averager(nn.Linear):
    def __init__(self, *sizes):
        super().__init__(*sizes)
        self.register_buffer("mean", torch.zeros(WIDTH))

    def forward(self, x):
        self.mean = 0.5 * self.mean + x.detach().mean(0)
        return super().forward(x - self.mean)


class Router(nn.Linear):
    def forward(self, x):
        self.penalty = x.square().mean()
        return super().forward(x)


class Recurrent(nn.GRU):
    """Too large to run eagerly as one module, so the eager tail starts inside it."""

    def __init__(self, *sizes):
        super().__init__(*sizes, num_layers=4)

    def forward(self, x):
        packed = nn.utils.rnn.pack_padded_sequence(x.expand(2, -1, -1), [2] * len(x))
        return super().forward(packed)[1][-1]


class Net(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))
        self.norm, self.drop = nn.BatchNorm1d(WIDTH), nn.Dropout(0.3)
        special = {
            "counter": Counter,
            "averager": Averager,
            "router": Router,
            "recurrent": Recurrent,
        }.get(name)
        if special:
            self.layers[1] = special(WIDTH, WIDTH)
        if name in ("branch", "experts"):
            self.layers[2] = Branch() if name == "branch" else Experts()
        if name == "tied":
            self.layers[5].weight = self.layers[0].weight
        if name == "frozen":
            self.layers[:3].requires_grad_(False)
        if name == "frozen_end":
            self.layers[3:].requires_grad_(False)
        if name == "spectral":
            self.layers[1] = nn.utils.spectral_norm(self.layers[1])

    def forward(self, batch):
        a, b, c, d, e, f = self.layers
        x, name = batch["x"], self.name
        if name == "overwrites_batch":
            x.mul_(2)
        if name == "mask_branch" and batch["mask"][0, 0]:
            x = x + 1
        if name == "branch_first" and x.mean() + 0 * torch.rand(()) > 0:
            x = -x
        first = a(x)
        view = first[:, :4]
        h = b(self.norm(first) if name in ("plain", "norm_twice") else first.tanh())
        h = c(self.drop(h) if name == "plain" else h)
        if name == "custom":
            h = Reversed.apply(h)
        if name == "no_grad":
            with torch.no_grad():
                scale = c(h).abs().mean()
            h = h * scale
        if name == "detached":
            h = h.detach()
        if name == "reshaped":
            h = h.unsqueeze_(0).transpose(1, 2).contiguous().transpose(1, 2)[0]
        h = checkpoint(d, h, use_reentrant=True) if name == "checkpointed" else d(h)
        if name == "root_branch":
            h = e(h) if h[0, 0] > h[1, 0] else h * first.max().item()
        elif name == "reused":
            h = a(b(h))
        elif name == "norm_twice":
            h = self.norm(h)
        elif name != "unused":
            h = e(h).relu_()
        if name == "renamed":
            h = reverse(h)
        if name == "printing":
            print(h.mean())
        out = f(h) + first * batch["mask"] + x
        if name == "view_changed":
            skip = a(x)
            part = skip[:, :4]
            out = out + f(out)
            part.mul_(3)
            out = out + skip
        return out, view


def loss(model, batch):
    out, view = model(batch)
    total = F.cross_entropy(out, batch["more"][0], reduction="sum") + 0.1 * view.square().sum()
    if model.name == "router":
        total = total + model.layers[1].penalty
    if model.name == "selected":
        total = total + out[batch["mask"]].square().sum()
    if model.name == "penalty":
        (slope,) = torch.autograd.grad(out.sum(), model.layers[5].weight, create_graph=True)
        total = total + slope.square().mean()
    return SCALE["loss"] * total, batch["mask"].sum() + 1


def batch(n):
    more = (torch.randint(WIDTH, (n,)), "text")
    return {"x": torch.randn(n, WIDTH), "mask": torch.rand(n, WIDTH) > 0.5, "more": more}


def tangle(name="plain"):
    return steplab.Workload(lambda: Net(name), batch, loss, default_batch=4)

"""Models with the habits that decide how FSDP is applied, and stand-ins for tp and ep."""

import random
from functools import partial

import torch
import torch.distributed as dist
import torch.nn.functional as F
from layout_models import sgd
from torch import nn
from torch.distributed.tensor import DTensor, Replicate
from torch.utils.checkpoint import checkpoint

import steplab
from steplab.train.parallel import layout, shards
from steplab.train.parameters import substitute

WIDTH = 8


class Layer(nn.Module):
    def __init__(self, habit, scale):
        super().__init__()
        self.habit, self.scale = habit, scale
        self.main, self.rare = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x, seen):
        if self.habit == "returns its input" and x[0, 0] > 0:
            return x
        if self.habit == "fills a list":
            seen.append(x.mean())
        y = self.main(x).tanh() * self.scale
        if self.habit == "routes inside" and x[0, 0] > 0.5:
            y = self.rare(y)
        output = (x + y).view(-1, WIDTH)
        if self.habit == "keeps a result":
            self.penalty = self.rare(output).square().mean()
        return output


class Stack(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.skipped, self.passes = habit, None, 0
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(Layer(habit, 1 / number) for number in (1, 2, 3))
        self.register_buffer("table", torch.arange(3.0))

    def forward(self, x):
        if self.habit == "asserts":
            assert x.isfinite().all()
        seen, h = [], self.stem(x)
        if self.habit == "counts its passes":
            self.passes += 1
        for layer in [each for index, each in enumerate(self.layers) if not self.skips(index, x)]:
            h = layer(h, seen)
            if self.habit == "overwrites an output":
                h += 1
        kept = [vars(layer).pop("penalty") for layer in self.layers if "penalty" in vars(layer)]
        return h.square().mean() + sum(seen) + sum(kept)

    def skips(self, index, x):
        """Each of these is rare, so that a trial pass runs every layer."""
        match self.habit:
            case "skips by data":
                return index == 1 and x[0, 0] > 1e6
            case "skips by torch":
                return torch.rand(()) < 1e-9
            case "skips by python":
                return random.random() < 1e-9
            case "skips after a warm-up":
                return self.table[0] > 100 and random.random() < 1e-9
        return index == self.skipped


class BranchingStack(Stack):
    def __init__(self, loop):
        super().__init__(None)
        self.loop = loop

    def forward(self, x):
        return getattr(self, self.loop)(self.stem(x)).square().mean()

    def with_if(self, h):
        for index, layer in enumerate(self.layers):
            if index != self.skipped:
                h = layer(h, [])
        return h

    def with_continue(self, h):
        for index in range(3):
            if index == self.skipped:
                continue
            h = self.layers[index](h, [])
        return h

    def with_a_method(self, h):
        for index, layer in enumerate(self.layers):
            h = self.unless(index == self.skipped, layer, h)
        return h

    def unless(self, skips, layer, h):
        return h if skips else layer(h, [])

    def in_either_branch(self, h):
        for layer in self.layers:
            if self.skipped:
                h = checkpoint(layer, h, [], use_reentrant=False)
                h = h / 2
            else:
                h = layer(h, [])
            if self.habit:
                h = h.tanh()
        return h


def stack(habit=None, **changes):
    fields = {"model": partial(Stack, habit), "loss": lambda model, x: model(x), "optimizer": sgd}
    return steplab.Workload(batch=lambda n: torch.randn(n, WIDTH), **fields | changes)


class Columns(nn.Linear):
    def forward(self, x):
        if not isinstance(self.weight, DTensor):
            return super().forward(x)
        whole = DTensor.from_local(x, self.weight.device_mesh, [Replicate()])
        return F.linear(whole, self.weight).full_tensor()


class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group):
        ctx.group, total = group, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx, grad):
        return Sum.apply(grad, ctx.group), None


class Experts(nn.Module):
    """Every expert sees every token. Once split, each rank runs its own on the group's tokens."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(2, WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        if not isinstance(self.weight, DTensor):
            return (x @ self.weight).tanh().sum(0)
        group = self.weight.device_mesh.get_group()
        padded = F.pad(x, (0, 0, len(x) * group.rank(), len(x) * (1 - group.rank())))
        own = (Sum.apply(padded, group) @ self.weight.to_local()).tanh().sum(0)
        return Sum.apply(own, group).chunk(2)[dist.get_rank(group)]


def splittable():
    def block():
        return nn.Sequential(nn.LayerNorm(WIDTH), Columns(WIDTH, WIDTH, bias=False), Experts())

    def model():
        return nn.Sequential(nn.Linear(WIDTH, WIDTH), block(), block())

    return stack(model=model, loss=lambda model, x: (model(x) - x).square().mean())


class SplitByHand(layout.Layout):
    """Makes the weights DTensors, as tp and ep do."""

    def __init__(self, inputs):
        self.tensors = inputs.rank_tensors

    def uncut_modules(self):
        modules = self.tensors.model.named_modules()
        return {name for name, module in modules if isinstance(module, Columns | Experts)}

    def apply(self):
        model, mesh = self.tensors.model, self.tensors.mesh
        for name, module in model.named_modules():
            dim = {Columns: "tp", Experts: "ep"}.get(type(module))
            if dim and mesh.width(dim) > 1 and self.tensors.holds(f"{name}.weight"):
                split = shards.sharded_parameter(module.weight, mesh.device_mesh(dim), 0)
                substitute(model, {module.weight: split})
                module.steplab_experts = dim == "ep"

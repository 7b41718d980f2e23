"""Compile backends and trainers with planted faults, and a few correct but unusual backends."""

import itertools
import os

import torch
from torch import nn

from steplab.train import losses, stepper, update
from steplab.train.parallel import data_parallel
from steplab.zoo.load import load


class Alter(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, change):
        ctx.change = change
        return tensor.view_as(tensor)

    @staticmethod
    def backward(ctx, grad):
        return ctx.change(grad), None


def altering(change, every=False):
    """A backend that changes the gradient of every weight, or of one matrix. That matrix is a third
    of the way through the model, or at the fraction that FAULT_AT gives."""

    def backend(graph, example):
        weights = [i for i, t in enumerate(example) if isinstance(t, nn.Parameter)]
        matrices = [i for i in weights if example[i].ndim > 1]
        at = int(len(matrices) * float(os.environ.get("FAULT_AT", 0.34)))
        chosen = weights if every else matrices[at : at + 1]

        def run(*inputs):
            return graph(
                *(Alter.apply(t, change) if i in chosen else t for i, t in enumerate(inputs))
            )

        return run

    return backend


def drop_some(grad):
    return grad * (torch.arange(grad.numel(), device=grad.device) % 10 != 0).view(grad.shape)


scaled = altering(lambda grad: grad * 1.01)
off_by_15_percent = altering(lambda grad: grad * (1 if grad.dtype == torch.float64 else 1.15))
doubled = altering(lambda grad: grad * 2)
zeroed = altering(torch.zeros_like)
negated = altering(torch.neg)
partly_dropped = altering(drop_some)
not_a_number = altering(lambda grad: grad * float("nan"))
missing = altering(lambda grad: None)
all_scaled = altering(lambda grad: grad * 1.01, every=True)
scaled_unless_fp64 = altering(lambda grad: grad if grad.dtype == torch.float64 else grad * 1.01)
zeroed_unless_fp64 = altering(lambda grad: grad * (grad.dtype == torch.float64))
all_doubled = altering(lambda grad: grad * 2, every=True)
_calls = itertools.count(1)
second_call = altering(lambda grad: grad * (1.05 if next(_calls) == 2 else 1))


class Redrawing(torch.autograd.Function):
    """Dropout whose backward pass draws a new mask."""

    @staticmethod
    def forward(ctx, tensor, rate):
        ctx.rate = rate
        return nn.functional.dropout(tensor, rate)

    @staticmethod
    def backward(ctx, grad):
        return nn.functional.dropout(grad, ctx.rate), None


class WrongDropout(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        if target is nn.functional.dropout:
            return Redrawing.apply(*args[:2])
        return super().call_function(target, args, kwargs)


def other_mask(graph, example):
    return WrongDropout(graph).run


def stale_buffers(graph, example):
    """The graph updates copies of the buffers."""
    buffers = [isinstance(t, torch.Tensor) and not t.requires_grad for t in example]
    return lambda *inputs: graph(
        *(t.clone() if b else t for t, b in zip(inputs, buffers, strict=True))
    )


class Rounding(torch.fx.Interpreter):
    """Moves each convolution's and linear layer's output by one fp32 rounding error."""

    def run_node(self, node):
        result = super().run_node(node)
        if node.target in (torch.conv2d, nn.functional.linear):
            signs = (
                torch.randint(2, result.shape, generator=torch.Generator().manual_seed(0)) * 2 - 1
            )
            return result + (result * signs.to(result) * 2.0**-23).detach()
        return result


def one_rounding(graph, example):
    return Rounding(graph).run


class WrongActivation(torch.fx.Interpreter):
    def run_node(self, node):
        result = super().run_node(node)
        return result * 1.02 if node.target is nn.functional.gelu else result


def wrong_forward(graph, example):
    return WrongActivation(graph).run


def own_random_numbers(graph, example):
    """Correct, but like Inductor it draws different dropout masks from eager."""

    def run(*inputs):
        torch.rand(3)
        return graph(*inputs)

    return run


def broken(model, fault, size="full"):
    """The workload of that name, in a process whose Trainer has a fault."""
    if fault == "not_averaged":
        losses.LossAverage.share = lambda self, loss: loss
    if fault == "not_cleared":
        update.WeightUpdate.clear_gradients = lambda self: None
    if fault == "not_stepped":
        stepper.OptimizerStepper.step = lambda self, overflow: None
    if fault == "not_reduced":
        data_parallel.DdpReplicas.micro_batch = lambda self, closing: self._ddp.no_sync()
    return load(model, {}, size)

"""Selective recomputation gives the same gradients, for less memory than none and less work than
full recomputation."""

import dataclasses
from collections import Counter

import layout_models
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
import torch.nn.functional as F
from precision_models import Calls, after_steps, regression
from rank_processes import on_ranks
from torch import nn
from torch.nn.attention.flex_attention import flex_attention
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from steplab.train import selective
from steplab.train.torch_private import OperatorMode

SELECTIVE = {"recompute": True, "recompute_policy": "selective"}


def costs(**keys):
    """The bytes that the forward pass leaves for the backward pass, and a step's FLOPs."""
    workload, saved = layout_models.workload("plain"), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    def loss(model, batch):
        saved.clear()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            result = workload.loss(model, batch)
        saved["kept"] = selective.kept_bytes()
        return result

    trainer, _ = after_steps(dataclasses.replace(workload, loss=loss), batch=8, accum=1, **keys)
    with FlopCounterMode(display=False) as counter:
        trainer.step(workload.batch(8))
    return sum(saved.values()), counter.get_total_flops()


def test_it_lies_between_no_recomputation_and_full():
    none, some, full = costs(), costs(**SELECTIVE), costs(recompute=True)
    assert full[0] < some[0] < 0.7 * none[0]
    assert none[1] < some[1] < full[1]
    assert selective.kept_bytes() == 0


class CountingOperators(OperatorMode):
    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls[func.name()] += 1
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("compile", ["none", pytest.param("aot_eager", marks=pytest.mark.slow)])
def test_attention_and_every_second_product_run_once(compile):
    workload = layout_models.workload("plain")
    trainer, found = after_steps(workload, accum=1, compile=compile, **SELECTIVE)
    torch.testing.assert_close(found, after_steps(workload, accum=1)[1])
    # A mode would keep compiled code from running, and the profiler also lists skipped calls.
    with CountingOperators() if compile == "none" else profile() as watcher:
        trainer.step(workload.batch(2))
    calls = watcher.calls if compile == "none" else Counter(e.name for e in watcher.events())
    assert calls["aten::_scaled_dot_product_flash_attention_for_cpu"] == 2
    assert 8 < calls["aten::addmm"] <= 12


def changes_a_product(layer, x):
    return (F.linear(x, layer.weight).mul_(2).relu_() + layer.bias).sin()


def changes_a_product_unseen(layer, x):
    output = layer(x)
    with torch._C._DisableTorchDispatch():
        output.data.add_(1)
    return output.sin()


def calls_flex_attention(layer, x):
    heads = x[:, None].detach()  # a CPU has no backward pass for it
    return layer(x + flex_attention(heads, heads, heads)[:, 0]).sin()


def stores_a_product(layer, x):
    layer.stored = layer(x)
    return (layer.stored + 1).sin()


def differentiates_twice(model, x):
    (slope,) = torch.autograd.grad(model(x.requires_grad_()).sum(), x, create_graph=True)
    return slope.square().sum()


def changes_what_was_stored(model, x):
    output = model(x)
    model[0].layer.stored.mul_(2)
    return output.sum() + model[0].layer.stored.sum()


def two_blocks(function):
    return regression(lambda: nn.Sequential(Calls(function), Calls(function)), length=3)


@pytest.mark.parametrize(
    ("function", "loss", "keys"),
    [
        (changes_a_product, None, {}),
        pytest.param(changes_a_product, None, {"compile": "aot_eager"}, marks=pytest.mark.slow),
        (changes_a_product_unseen, None, {}),
        pytest.param(calls_flex_attention, None, {}, marks=pytest.mark.slow),
        (stores_a_product, changes_what_was_stored, {}),
        (lambda layer, x: layer(x).sin(), differentiates_twice, {}),
        (lambda layer, x: F.dropout(layer(x.mul_(2))).sin(), None, {"precision": "amp-bf16"}),
    ],
)
def test_gradients_equal_those_without_recomputation(function, loss, keys):
    workload = two_blocks(function)
    workload = dataclasses.replace(workload, loss=loss or (lambda m, x: m(x + 1).float().mean()))
    found, expected = after_steps(workload, **keys, **SELECTIVE), after_steps(workload, **keys)
    torch.testing.assert_close(found[1], expected[1])


def test_dropout_after_a_kept_random_operator_draws_the_same_mask(monkeypatch):
    """No attention kernel of a CPU has dropout, so another random operator takes its place."""
    for names in ("_ATTENTION", "_CANDIDATES"):
        monkeypatch.setattr(selective, names, getattr(selective, names) | {"aten::rand_like"})
    workload = two_blocks(lambda layer, x: F.dropout(layer(x) * torch.rand_like(x)).sin())
    torch.testing.assert_close(after_steps(workload, **SELECTIVE)[1], after_steps(workload)[1])


def exchanges(layer, x):
    rows = layer(x.flatten(0, 1))
    dist.all_reduce(rows.detach())
    moved = collectives.all_to_all_single_autograd(rows, None, None, dist.group.WORLD)
    return (moved * 2).sin().view_as(x)


def compare_on_ranks():
    workload, counts, found = two_blocks(exchanges), [], []
    for keys in ({}, SELECTIVE, {"recompute": True}):
        with profile() as profiler:
            found.append(after_steps(workload, steps=1, dp=2, **keys)[1])
        counts.append(sum(each.name == "gloo:all_to_all" for each in profiler.events()))
    torch.testing.assert_close(found[1], found[0])
    return counts


@pytest.mark.slow
def test_an_all_to_all_is_not_repeated():
    none, some, full = on_ranks(2, compare_on_ranks)[0]
    assert none == some < full

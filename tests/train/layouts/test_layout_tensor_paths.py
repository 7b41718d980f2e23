"""Tensor parallelism on habits of real models, and on passes that differ from its trial pass."""

import json
from dataclasses import replace
from functools import partial

import layout_models
import pytest
import torch
import torch.nn.functional as F
from against_plain_loop import assert_equals_plain_loop, compare_with_plain_loop
from rank_processes import on_ranks
from tensor_models import HEAD, HEADS, WIDTH, Mixer, Stack, chain, stack
from torch import nn

import steplab
from steplab.core.errors import Unsupported
from steplab.zoo.load import load

KEYS = {"device": "cpu", "tp": 2, "batch": 3, "clip_norm": 0.25}


def attend(*operands, mask=None):
    heads = (each.unflatten(-1, (-1, HEAD)).transpose(1, 2) for each in operands)
    return F.scaled_dot_product_attention(*heads, mask, enable_gqa=True).transpose(1, 2)


class Habit(nn.Module):
    def __init__(self, habit):
        super().__init__()
        self.habit, self.gain = habit, nn.Parameter(torch.rand(HEAD))
        self.q, self.k, self.v, self.o = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x):
        q, k, v, mask = self.q(x), self.k(x), self.v(x), None
        if self.habit == "norm" or (self.habit == "long" and x.shape[1] > 20):
            q = F.normalize(q, dim=-1)
        if self.habit == "weight":
            q = (q.unflatten(-1, (-1, HEAD)) * self.gain).flatten(-2)
        if self.habit == "mask":
            mask = torch.zeros(HEADS, x.shape[1], x.shape[1])
        if self.habit == "harmless":
            q = q.tanh()
            self.logged = q.norm()
        mixed = attend(q, k, v, mask=mask).contiguous()
        if self.habit == "view_as":
            return self.o((mixed + x.view_as(mixed)).view_as(x))
        return self.o(mixed.flatten(2))


class Fused(nn.Module):
    """One layer gives q, k, v and both halves of a gated MLP."""

    def __init__(self, keys):
        super().__init__()
        self.widths = WIDTH, keys, keys, 4 * WIDTH
        self.first, self.o = nn.Linear(WIDTH, sum(self.widths)), nn.Linear(3 * WIDTH, WIDTH)

    def forward(self, x):
        *operands, hidden = self.first(x).split(self.widths, dim=-1)
        gate, up = hidden.chunk(2, dim=-1)
        return self.o(torch.cat([attend(*operands).flatten(2), gate.sigmoid() * up], dim=-1))


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, 3)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 32), nn.Tanh(), nn.Linear(32, WIDTH)) for _ in range(3)
        )

    def forward(self, x):
        (weight, chosen), y = self.router(x).softmax(-1).max(-1), torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            if (own := chosen == index).any():
                y[own] = expert(x[own]) * weight[own][:, None]
        return y


def mixing(kind, *args):
    return replace(stack("grouped"), model=lambda: Stack(lambda: Mixer(kind(*args))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mix", "styles"),
    [
        ((Habit, "view_as"), {"q": "colwise", "o": "rowwise"}),
        ((Habit, "norm"), {"q": "colwise_gather_output", "k": "colwise"}),
        ((Fused, WIDTH), {"first": "packed_colwise", "o": "packed_rowwise"}),
        ((Fused, HEAD), {"first": "colwise_gather_output", "o": "rowwise_split_input"}),
        ((Routed,), {"experts.*.0": "colwise", "experts.*.2": "rowwise"}),
    ],
    ids=["view_as", "norm-over-heads", "nested-cuts", "one-fused-key-head", "list-of-experts"],
)
def test_little_stays_replicated(mix, styles):
    plan = assert_equals_plain_loop(partial(mixing, *mix), tp=2).tp_plan
    assert {name: plan.get(f"blocks.*.mix.{name}") for name in styles} == styles


def later_paths():
    ids = torch.randint(21, (2, 6), generator=torch.Generator().manual_seed(0))
    cases = {"norm": "normalize", "long": "normalize", "weight": "mul", "mask": "scaled_dot"}
    for habit, call in (cases | {"harmless": None}).items():
        trainer = steplab.Trainer(mixing(Habit, "long"), device="cpu", tp=2, batch=2)
        trainer.step(ids)
        trainer.model.blocks[1].mix.habit = habit
        if call is None:
            assert trainer.step(ids).isfinite() and trainer.model.blocks[1].mix.logged > 0
            continue
        with pytest.raises(Unsupported, match=rf"{call}\w* in (Habit.forward|attend), line \d+"):
            trainer.step(ids.repeat(1, 4) if habit == "long" else ids)


def test_a_path_that_the_trial_did_not_take_is_refused_unless_harmless():
    on_ranks(2, later_paths)


def padded_later(model, **settings):
    def batch(n):
        made = layout_models.batch(n)
        return made | {"mask": (made["labels"] != -100) | (n == 2)}

    def loss(model, batch):
        return layout_models.loss(partial(model, attention_mask=batch["mask"].long()), batch)

    return replace(layout_models.workload(model, **settings), batch=batch, loss=loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make_workload",
    [
        partial(padded_later, "qwen3", num_key_value_heads=1),
        partial(padded_later, "bloom", hidden_size=32, n_head=4, n_layer=1),
    ],
    ids=["one-key-head", "bloom"],
)
def test_three_padded_samples_after_a_trial_on_two_full_ones(make_workload):
    on_ranks(2, compare_with_plain_loop, make_workload, 1e-3, KEYS)


@pytest.mark.slow
def test_a_chain_of_layers_with_a_pipeline():
    report = assert_equals_plain_loop(partial(chain, 12, 8, 12, 3), tp=2, pp=2)
    assert set(report.tp_plan) == {"0", "2", "4", "6"}


def chunked(folder):
    workload = load(f"hf:{folder}", {"seq_len": 12, "loss": "chunked"})
    return replace(workload, optimizer=layout_models.sgd)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"pp": 2}, {"compile": "aot_eager"}], ids=str)
def test_a_chunked_loss_splits_the_tied_head(tmp_path, keys):
    config = layout_models.CONFIGS["qwen3"] | {"model_type": "qwen3", "vocab_size": 101}
    (tmp_path / "config.json").write_text(json.dumps(config | {"initializer_range": 0.1}))
    report = assert_equals_plain_loop(partial(chunked, tmp_path), tp=2, **keys)
    assert report.tp_plan["lm_head"] == "colwise_gather_output"


class OwnWeights(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(8 * WIDTH, WIDTH) / WIDTH)

    def forward(self, x):
        return F.linear(x, self.up).relu() @ self.up


@pytest.mark.slow
def test_a_note_says_when_much_stays_unsplit():
    notes = assert_equals_plain_loop(partial(mixing, OwnWeights), tp=2).notes
    assert any(note.endswith("unsplit; the largest is blocks.*.mix.up") for note in notes)


def reformer():
    return replace(load("hf_Reformer", size="tiny"), optimizer=layout_models.sgd)


def finite_step(make_workload):
    workload = make_workload()
    return steplab.Trainer(workload, **KEYS).step(workload.batch(3)).isfinite().item()


@pytest.mark.slow
def test_a_reversible_backward_pass_may_take_another_path():
    assert all(on_ranks(2, finite_step, reformer))

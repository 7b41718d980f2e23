"""Several optimizers, Muon and zero1."""

from functools import partial

import layout_models
import pytest
import torch
import torch.distributed as dist
from against_plain_loop import USUAL, assert_equals_plain_loop, compare_with_plain_loop
from optimizer_cases import (
    OddShapes,
    adamw,
    build,
    by_name,
    halving,
    normalized,
    odd_shapes,
    take_steps,
    with_optimizers,
)
from rank_processes import on_ranks
from torch import nn
from torch.testing import assert_close

from steplab import InputError, Setup, Unsupported
from steplab.train.muon import hidden_matrices, muon_with_adamw
from steplab.train.parallel.shards import local_part
from steplab.train.patching import patched

ZERO1 = {"dp": 2, "shard": "zero1"}
FSDP = {"dp": 2, "shard": "fsdp"}
slow = partial(pytest.param, marks=pytest.mark.slow)


def compare_optimizers(model, keys):
    keys = USUAL | keys
    compare_with_plain_loop(partial(with_optimizers, by_name, model), 1e-3, keys)
    if "pp" not in keys:  # a stage cannot pool over the other stages' weights
        compare_with_plain_loop(partial(with_optimizers, normalized, model), 1e-3, keys)
    if model != "plain":  # its key biases have no gradient but noise, which AdamW magnifies
        # Muon's products are in bf16, so the order of a gradient's sum shows in its update.
        muon = partial(with_optimizers, partial(muon_with_adamw, lr=1e-4), model)
        compare_with_plain_loop(muon, 0.05, keys)


@pytest.mark.parametrize(
    ("model", "keys"),
    [
        ("llama", ZERO1),
        ("llama", {"tp": 2}),
        slow("llama", FSDP),
        slow("llama", ZERO1 | {"pp": 2}),
        slow("llama", ZERO1 | {"cp": 2}),
        slow("llama", FSDP | {"tp": 2}),
        slow("plain", ZERO1 | {"tp": 2}),
        slow("mixtral", {"dp": 2, "ep": 2}),
        slow("mixtral", {"dp": 4, "ep": 2, "shard": "zero1"}),
        slow("mixtral", {"dp": 4, "ep": 2, "shard": "fsdp"}),
    ],
    ids=str,
)
def test_optimizers_step_as_in_a_plain_loop(model, keys):
    on_ranks(Setup.read(keys).ranks, compare_optimizers, model, keys)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_every_optimizer_has_the_schedule_and_the_tensors_that_are_stepped(precision):
    seen = {}

    def optimizers(model):
        seen.update(model.named_parameters())
        return by_name(model)

    trainer = build(with_optimizers(optimizers, lr_schedule=halving), precision=precision)
    take_steps(trainer, 0, 3)
    taken = 3 - trainer.skipped_steps
    assert taken and trainer.optimizer is trainer.optimizers[0]
    assert [each.param_groups[0]["lr"] for each in trainer.optimizers] == [0.01 / 2**taken] * 4
    assert seen.keys() == dict(trainer.named_parameters()).keys()
    assert set(seen.values()) == {p for each in trainer.optimizers for p in each.state}
    assert {p.dtype for p in seen.values()} == {torch.float32}


def test_the_setup_key_overrides_the_optimizers():
    trainer = build(with_optimizers(by_name), optimizer="muon")
    assert [type(each) for each in trainer.optimizers] == [torch.optim.Muon, torch.optim.AdamW]


@pytest.mark.parametrize(
    ("optimizers", "words"),
    [
        (lambda model: [], "no optimizer"),
        (lambda model: None, "not NoneType"),
        (lambda model: [adamw(model.parameters())] * 2, "twice"),
    ],
)
def test_what_is_not_a_list_of_optimizers_is_refused(optimizers, words):
    with pytest.raises(InputError, match=words):
        build(with_optimizers(optimizers))


def test_only_the_optimizer_that_needs_it_gets_a_dense_gradient():
    def model():
        return nn.Sequential(nn.Embedding(1001, 4, sparse=True), nn.Linear(4, 1))

    def optimizers(model):
        return torch.optim.SparseAdam(model[0].parameters()), adamw(model[1].parameters())

    trainer = build(odd_shapes(None, model=model, optimizers=optimizers), clip_norm=1.0)
    take_steps(trainer, 0, 1)
    assert trainer.model[0].weight.grad.is_sparse


@pytest.mark.parametrize(
    ("model", "endings"),
    [
        ("llama", {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}),
        ("mixtral", {f"{name}_proj" for name in "qkvo"}),
        ("gpt2", {"c_attn", "c_proj", "c_fc"}),
        ("plain", {"first", "second", "d", "e"}),
    ],
)
def test_muon_takes_the_hidden_matrices(model, endings):
    built = layout_models.workload(model).model()
    hidden = hidden_matrices(built)
    assert {name.split(".")[-2] for name, p in built.named_parameters() if p in hidden} == endings


def test_muon_leaves_out_the_head_of_a_plain_model():
    model = nn.Sequential(nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3))
    assert hidden_matrices(model) == {model[0].weight, model[1].weight}


def zero1_costs():
    keys = USUAL | {"dp": 3, "shard": "zero1", "channels_last": True}
    compare_with_plain_loop(partial(odd_shapes, partial(adamw, fused=True)), 1e-3, keys)
    trainer = build(odd_shapes(), dp=3, shard="zero1")
    gathers = []
    name = next(n for n in ("all_gather_single", "all_gather_into_tensor") if hasattr(dist, n))
    gather = getattr(dist, name)
    with patched(dist, name, lambda *args: gathers.append(gather(*args))):
        take_steps(trainer, 0, 1)
    with torch.no_grad():
        stepped = [local_part(p) for p in trainer.optimizer.param_groups[0]["params"]]
        state = [local_part(t) for each in trainer.optimizer.state.values() for t in each.values()]
    memory = {p.untyped_storage().data_ptr() for p in trainer.parameters()}
    assert {part.untyped_storage().data_ptr() for part in stepped} == memory
    assert len(gathers) == 1
    return sum(t.untyped_storage().nbytes() for t in state) / (8 * trainer.parameter_count)


def test_zero1_divides_the_state_evenly_and_copies_no_weight():
    assert on_ranks(3, zero1_costs) == pytest.approx([1 / 3] * 3, rel=0.02)


def frozen_table():
    model = OddShapes()
    model.table.requires_grad_(False)
    return model


def scripted(precision, shard):
    workload = odd_shapes(model=frozen_table, lr_schedule=None)
    trainer = build(workload, dp=2, shard=shard, precision=precision, clip_norm=0.5)
    take_steps(trainer, 0, 6)
    trainer.model.table.requires_grad_(True)
    trainer.optimizer.add_param_group({"params": trainer.model.table.weight, "lr": 0.1})
    with torch.no_grad():
        trainer.model.wide.weight.neg_()
    trainer.model.mix.bias.data = torch.ones_like(trainer.model.mix.bias)
    take_steps(trainer, 6, 4)
    saved = trainer.checkpoint()
    assert "table.weight" in saved["optimizer"]["state"]
    gradients = {name: p.grad for name, p in trainer.named_parameters()}
    parts = saved["weights"], saved["masters"], saved["optimizer"]["state"]
    return *parts, gradients, dict(trainer.whole_gradients())


def zero1_against_ddp():
    for precision in ("fp32", "fp16"):
        assert_close(scripted(precision, "zero1"), scripted(precision, "none"))
    with pytest.raises(Unsupported, match="Adafactor cannot step sharded"):
        take_steps(build(odd_shapes(torch.optim.Adafactor), **ZERO1), 0, 1)


def test_zero1_follows_a_script_that_unfreezes_and_rewrites_weights():
    on_ranks(2, zero1_against_ddp)


class BySection(torch.optim.SGD):
    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight -= torch.cat([part / part.norm() for part in weight.grad.chunk(3)])


def by_section():
    return with_optimizers(lambda model: BySection([model.stack[0].b.first.weight]))


@pytest.mark.slow
def test_an_optimizer_that_takes_a_fused_weight_apart_is_refused_under_tp():
    with pytest.raises(Unsupported, match="takes a fused weight"):
        assert_equals_plain_loop(by_section, tp=2)

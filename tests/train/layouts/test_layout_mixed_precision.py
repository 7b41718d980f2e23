"""mixed-bf16 and fp8: the model computes on copies, and the optimizer steps fp32 weights."""

import dataclasses
import sys
from functools import partial

import layout_models
import pytest
import torch
from precision_models import Calls, after_steps, distance, gradients_by_hand, mlp, regression
from rank_processes import on_ranks
from torch import nn

import steplab
from steplab.core.errors import Unsupported
from steplab.train import compiler, float8
from steplab.train.float8_layers import choose_float8_layers
from steplab.train.flops.live import count_flops

slow = pytest.mark.slow


class Varied(nn.Module):
    """Tied, sparse, frozen and unused weights, and an attribute on one."""

    def __init__(self):
        super().__init__()
        self.table, self.unused = nn.Embedding(8, 16, sparse=True), nn.Linear(2, 2)
        self.blocks = nn.ModuleList(Calls(self.scaled) for _ in range(3))
        self.blocks[1].layer.weight = self.blocks[0].layer.weight
        self.blocks[2].layer.bias.requires_grad_(False)

    @staticmethod
    def scaled(layer, x):
        assert isinstance(layer.weight, nn.Parameter)
        return (layer(x) * getattr(layer.weight, "gain", 1)).tanh()

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = block(x)
        return x


@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_are_those_of_a_bf16_model_summed_in_fp32(recompute):
    workload = dataclasses.replace(regression(Varied), batch=lambda n: torch.randint(8, (n,)))
    keys = {"batch": 2, "accum": 4, "recompute": recompute}
    trainer = steplab.Trainer(workload, device="cpu", precision="mixed-bf16", **keys)
    batches, before = [workload.batch(2) for _ in range(4)], dict(trainer.named_parameters())
    expected = gradients_by_hand(_copy(trainer), workload.loss, batches)
    trainer.step(micro_batches=batches)
    found = dict(trainer.named_gradients())
    assert found["table.weight"].is_sparse
    torch.testing.assert_close({n: g.to_dense() for n, g in found.items()}, expected)
    assert all(weight is before[name] for name, weight in trainer.named_parameters())
    assert {value.dtype for value in trainer.state_dict().values()} == {torch.float32}
    assert type(trainer.model.blocks[0].layer) is nn.Linear


def _copy(trainer):
    model = Varied()
    model.load_state_dict(trainer.state_dict())
    return model


def test_a_weights_attributes_reach_the_recomputation():
    def build():
        model = Varied()
        model.blocks[2].layer.weight.gain = 3
        return model

    workload = dataclasses.replace(regression(build), batch=lambda n: torch.randint(8, (n,)))
    _, found = after_steps(workload, precision="mixed-bf16", recompute=True)
    _, expected = after_steps(workload)
    del found["table.weight"]
    assert distance(found, expected) < 0.03


def test_small_updates_are_kept():
    moved = {}
    for precision in ("bf16", "mixed-bf16"):
        start, _ = after_steps(regression(mlp), steps=0, precision=precision)
        end, _ = after_steps(regression(mlp, lr=1e-4), precision=precision)
        moved[precision] = (start.model[4].bias != end.model[4].bias).float().mean()
    assert moved["bf16"] < 0.2 and moved["mixed-bf16"] == 1


def test_a_gradient_arrives_before_the_backward_pass_goes_on():
    events = []

    def first(layer, x):
        output = layer(x)
        output.register_hook(lambda _: events.append("earlier layer"))
        return output

    def build():
        model = nn.Sequential(Calls(first), nn.Linear(16, 16))
        model[1].weight.register_hook(lambda grad: events.append(grad.dtype))
        return model

    after_steps(regression(build), steps=1, accum=1, precision="mixed-bf16")
    assert events == [torch.float32, "earlier layer"]


class WithBuffers(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("places", torch.randn(16))
        self.first, self.norm = nn.Linear(16, 16, bias=False), nn.BatchNorm1d(16)
        self.rnn, self.last = nn.GRU(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.last(self.rnn(self.norm(self.first(x + self.places)))[0])


def with_buffers():
    return regression(WithBuffers)


def test_buffers_stay_in_fp32():
    trainer, found = after_steps(with_buffers(), batch=8, precision="mixed-bf16")
    plain, expected = after_steps(with_buffers(), batch=8)
    assert 1e-4 < distance(found, expected) < 0.03
    statistics = trainer.model.norm.running_var, plain.model.norm.running_var
    torch.testing.assert_close(*statistics, rtol=0.01, atol=0)


def clamps(layer, x):
    layer.weight.data.clamp_(-0.1, 0.1)
    return layer(x)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (clamps, "overwrites the weight layer.weight"),
        (lambda layer, x: layer.requires_grad_(False)(x), "freezes a weight"),
        (lambda layer, x: layer(x) @ torch.eye(16), "an operator refuses that"),
    ],
)
def test_what_a_copy_cannot_do_is_refused(function, message):
    with pytest.raises(Unsupported, match=message):
        after_steps(regression(lambda: Calls(function)), precision="mixed-bf16")


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
@pytest.mark.parametrize("tokens", [16, 5])
def test_float8_equals_torchaos_own_layers(recipe, tokens):
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    workload, precision = regression(mlp), {"tensorwise": "fp8", "rowwise": "fp8-rowwise"}[recipe]
    trainer = steplab.Trainer(workload, device="cpu", precision=precision, batch=tokens)
    model, batch = mlp(), workload.batch(tokens)
    model.load_state_dict(trainer.state_dict())
    model[1].inplace = model[3].inplace = False
    config = dataclasses.replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True)
    convert_to_float8_training(model, config=config, module_filter_fn=lambda _, name: name != "4")
    expected = gradients_by_hand(model, workload.loss, [batch.bfloat16()])
    trainer.step(batch)
    torch.testing.assert_close(dict(trainer.named_gradients()), expected)
    assert "2 of 3 linear layers" in trainer.report.notes[0]
    assert "emulated" in trainer.report.notes[1]


def test_padding_does_not_count_as_work():
    workload = regression(mlp)
    trainers = [after_steps(workload, steps=0, precision=each)[0] for each in ("fp8", "fp32")]
    padded, plain = (count_flops(partial(each.step, workload.batch(4))) for each in trainers)
    assert padded == plain


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.pick, self.odd = nn.Linear(32, 16), nn.Linear(32, 24)
        self.many = nn.ModuleList(nn.Linear(32, 32) for _ in range(16))


def test_heads_routers_and_odd_sizes_stay_in_bf16():
    model = nn.ModuleDict({"out": nn.Linear(32, 64), "words": nn.Embedding(64, 32)})
    model["layers"] = nn.ModuleList([Routed()])
    assert choose_float8_layers(model).left_out == {
        "the output head": ["out"],
        "a router": ["layers.0.pick"],
        "a size that is not a multiple of 16": ["layers.0.odd"],
    }


def test_gpt2s_layers_compute_in_float8():
    workload = layout_models.workload("gpt2")
    _, found = after_steps(workload, precision="fp8")
    assert 0.03 < distance(found, after_steps(workload)[1]) < 0.2


def test_float8_without_a_layer_or_without_torchao_is_refused(monkeypatch):
    with pytest.raises(Unsupported, match="no layer can compute in float8"):
        after_steps(regression(lambda: nn.Linear(16, 4)), precision="fp8")
    monkeypatch.setattr(float8, "_PRODUCTS", {})
    monkeypatch.setitem(sys.modules, "torchao.float8", None)
    with pytest.raises(Unsupported, match=r"pip install .*torchao"):
        after_steps(regression(mlp), precision="fp8")


@slow
@pytest.mark.parametrize("precision", ["mixed-bf16", "fp8"])
def test_compiles_once(precision):
    workload = regression(lambda: nn.Sequential(WithoutRnn(), WithoutRnn()))
    graphs = compiler.compile_stats()[1]
    keys = {"steps": 3, "batch": 8, "precision": precision}
    _, found = after_steps(workload, compile="aot_eager", recompute=True, **keys)
    assert compiler.compile_stats()[1] == graphs + 1
    assert distance(found, after_steps(workload, **keys)[1]) < 0.02


class WithoutRnn(WithBuffers):
    def forward(self, x):
        return self.last(self.norm(self.first(x + self.places)))


def compare_with_one_process(make_workload, keys, expected, tolerance):
    workload = make_workload()
    trainer = steplab.Trainer(workload, device="cpu", batch=4, global_batch=16, **keys)
    torch.manual_seed(1)
    for _ in range(2):
        batches = [workload.batch(4) for _ in range(4)]
        trainer.step(micro_batches=batches[trainer.replica :: trainer.setup.dp])
    found = dict(trainer.whole_gradients())
    assert found.keys() == dict(trainer.named_parameters()).keys()
    assert {grad.dtype for grad in found.values()} == {torch.float32}
    assert expected is None or distance(found, expected) < tolerance
    return found, trainer.recordings


PLAIN = partial(layout_models.workload, "plain")
SELECTIVE = {"recompute": True, "recompute_policy": "selective"}


@pytest.mark.parametrize(
    ("make_workload", "precision", "keys"),
    [
        (PLAIN, "mixed-bf16", {"dp": 2}),
        (partial(regression, mlp), "mixed-bf16", {"pp": 2, "schedule": "zero-bubble"}),
        pytest.param(PLAIN, "fp8", {"pp": 2}, marks=slow),
        pytest.param(PLAIN, "fp8", {"pp": 2, "attention_kernel": "flash"} | SELECTIVE, marks=slow),
        pytest.param(with_buffers, "mixed-bf16", {"pp": 2}, marks=slow),
    ],
)
def test_layouts_have_the_numerics_of_one_process(make_workload, precision, keys):
    expected, _ = compare_with_one_process(make_workload, {"precision": precision}, None, 0)
    keys = keys | {"precision": precision}
    # A pipeline sums a tied weight's two gradients in fp32, which later steps amplify.
    tolerance = 0.1 if precision == "fp8" else 0.005
    results = on_ranks(2, compare_with_one_process, make_workload, keys, expected, tolerance)
    assert max(recordings for _, recordings in results) <= 1


def records_again():
    workload = regression(mlp)
    trainer = steplab.Trainer(workload, device="cpu", batch=4, accum=2, pp=2, precision="fp8")
    torch.manual_seed(1)
    trainer.step(workload.batch(8))
    for name, weight in trainer.named_parameters():
        weight.requires_grad_(name != "2.weight")
    trainer.step(micro_batches=[workload.batch(3), workload.batch(5)])
    return dict(trainer.named_gradients())


@slow
def test_a_pipeline_records_again_during_a_step():
    found = {name: g for own in on_ranks(2, records_again) for name, g in own.items()}
    workload = regression(mlp)
    trainer, _ = after_steps(workload, steps=1, batch=4, precision="fp8")
    trainer.model[2].weight.requires_grad_(False)
    trainer.step(micro_batches=[workload.batch(3), workload.batch(5)])
    torch.testing.assert_close(found, dict(trainer.named_gradients()))

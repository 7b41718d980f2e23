"""One replica's step against a hand-written loop."""

import os

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from train_cases import (
    Tagger,
    assert_same_training,
    batches,
    by_hand,
    classifier,
    gradients,
    tagger,
)

from steplab import InputError, Setup, Trainer, Unsupported, Workload
from steplab.train.lamb import Lamb

LOW = {"amp-fp16": 0.01, "fp16": 0.02, "amp-bf16": 0.06, "bf16": 0.1}


@pytest.mark.parametrize("workload", [classifier(), tagger()], ids=["per-sample", "sum-count"])
@pytest.mark.parametrize("accum", [1, 3, 12])
@pytest.mark.parametrize("clip_norm", [None, 0.1])
def test_accumulation_equals_one_large_batch(workload, accum, clip_norm):
    data = batches(workload, 12)
    trainer = Trainer(workload, batch=12 // accum, accum=accum, clip_norm=clip_norm)
    losses = [trainer.step(batch) for batch in data]
    assert_same_training(trainer, losses, *by_hand(workload, data, clip_norm))


def test_counts_of_zero():
    data = batches(tagger(), 8)
    data[0][1][:4] = -100
    trainer = Trainer(tagger(), batch=2, accum=4)
    losses = [trainer.step(batch) for batch in data]
    assert_same_training(trainer, losses, *by_hand(tagger(), data))

    assert trainer.step((data[0][0], torch.full((8, 9), -100))) == 0
    assert not any(p.grad.any() for p in trainer.parameters())


def test_micro_batches_are_taken_once_just_before_use():
    events = []

    class Lazy:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            events.append(index)
            return torch.full((1, 6), float(index))

    def loss(model, batch):
        events.append("loss")
        return 0 * model(batch).sum() + batch.mean()

    assert Trainer(classifier(loss=loss), accum=7).step(micro_batches=Lazy()) == 1
    assert events == [0, "loss", 1, "loss", 2, "loss"]


@pytest.mark.parametrize("precision", LOW)
@pytest.mark.parametrize("mode", ["train", "forward-backward"])
@pytest.mark.parametrize("workload", [classifier(), tagger()], ids=["per-sample", "sum-count"])
def test_low_precision_leaves_the_true_gradient(workload, mode, precision):
    (batch,) = batches(workload, 16, steps=1)
    trainer = Trainer(workload, batch=4, accum=4, precision=precision, mode=mode, clip_norm=0.1)
    seen = set()
    layer = next(m for m in trainer.model.modules() if isinstance(m, nn.Linear))
    layer.register_forward_hook(lambda module, inputs, output: seen.add(output.dtype))
    for attempt in range(8):
        loss = trainer.step(batch)
        if trainer.skipped_steps == attempt:
            break
    model, losses = by_hand(workload, [batch], clip_norm=0.1)
    low = torch.float16 if "fp16" in precision else torch.bfloat16
    assert seen == {low}
    assert layer.weight.dtype == (torch.float32 if "amp" in precision else low)
    assert_close(loss, losses[0], rtol=LOW[precision], atol=0)
    assert_close(gradients(trainer.model), gradients(model), rtol=0, atol=LOW[precision] * 0.03)


def test_a_huge_count_does_not_overflow_fp16():
    workload = Workload(
        lambda: nn.Linear(1, 1),
        lambda n: torch.full((n, 1), 0.5),
        lambda model, x: (model(x).float().sum() / 4, len(x)),
    )
    trainer = Trainer(workload, batch=2**17, accum=2, precision="fp16", mode="forward-backward")
    trainer.step(workload.batch(2**18))
    assert trainer.skipped_steps == 0
    assert trainer.model.weight.grad.item() == pytest.approx(1 / 8, rel=0.01)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("optimizer", [None, "sgd", "adam", "adamw", "adamw-fused", "lamb"])
def test_every_optimizer_learns(optimizer, precision):
    trainer = Trainer(tagger(optimizer=None), optimizer=optimizer, precision=precision)
    (batch,) = batches(tagger(), 8, steps=1)
    losses = [trainer.step(batch) for _ in range(20)]
    assert losses[-1] < losses[0]
    assert type(trainer.optimizer).__name__.lower() == (optimizer or "adamw").split("-")[0]


@pytest.mark.parametrize("precision", ["amp-fp16", "fp16"])
@pytest.mark.parametrize("optimizer", ["adamw", "adamw-fused"])
@pytest.mark.parametrize("is_cuda", [False, True])
def test_overflow_skips_the_step_and_the_schedule(optimizer, precision, is_cuda, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", is_cuda)  # a CPU's fused kernels can skip too
    workload = classifier(lr_schedule=lambda o: torch.optim.lr_scheduler.ExponentialLR(o, 0.5))
    trainer = Trainer(workload, precision=precision, optimizer=optimizer)
    before, (batch,) = trainer.state_dict(), batches(workload, 8, steps=1)
    trainer.step(batch | {"x": batch["x"] * float("inf")})
    assert (trainer.skipped_steps, trainer.optimizer.param_groups[0]["lr"]) == (1, 1e-4)
    assert_close(trainer.state_dict(), before, rtol=0, atol=0)
    trainer.step(batch)
    assert (trainer.skipped_steps, trainer.optimizer.param_groups[0]["lr"]) == (1, 5e-5)


def test_fp32_turns_tf32_off_for_the_step_only():
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32

    inside = []
    trainer = Trainer(classifier(loss=lambda m, x: inside.append(flags()) or m(x).sum()))
    torch.set_float32_matmul_precision("medium")
    try:
        trainer.step(torch.ones(2, 6))
        assert (inside, flags()) == ([(False, False)], (True, True))
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize("mode", ["forward-backward", "infer"])
def test_modes_without_an_optimizer(mode):
    trainer = Trainer(tagger(), mode=mode, batch=4, accum=2)
    before, (batch,) = trainer.state_dict(), batches(tagger(), 8, steps=1)
    model, (expected,) = by_hand(tagger(), [batch])
    assert_close([trainer.step(batch), trainer.step(batch)], [expected] * 2)
    assert trainer.optimizer is None
    assert trainer.model.training == (mode != "infer")
    assert_close(trainer.state_dict(), before, rtol=0, atol=0)
    none = dict.fromkeys(gradients(model))
    assert_close(gradients(trainer.model), none if mode == "infer" else gradients(model))


def test_channels_last():
    workload = Workload(
        lambda: nn.ModuleList([nn.Conv2d(3, 4, 3), nn.Conv3d(2, 2, 2)]),
        lambda n: torch.randn(n, 3, 5, 5),
        lambda model, x: model[0](x).mean(),
    )
    trainer = Trainer(workload, channels_last=True)
    placed = trainer.place({"x": workload.batch(2), "exact": torch.ones(2).double()})
    assert placed["x"].is_contiguous(memory_format=torch.channels_last)
    assert trainer.model[0].weight.is_contiguous(memory_format=torch.channels_last)
    assert placed["exact"].dtype == torch.float64
    assert trainer.place(placed) is placed


def test_init_keeps_tied_weights_tied():
    def build():
        assert torch.empty(1).is_meta
        return Tagger()

    trainer = Trainer(tagger(model=build, init=lambda m: [p.fill_(2) for p in m.parameters()]))
    assert trainer.model.head.weight is trainer.model.embed.weight
    assert all((p == 2).all() and p.requires_grad for p in trainer.parameters())


def test_lazy_layers_and_sparse_tables_train_with_the_default_optimizer():
    lazy = classifier(model=lambda: nn.LazyLinear(3), optimizer=None)
    sparse = tagger(model=lambda: Tagger(sparse=True, tied=False), optimizer=None)
    for workload in (lazy, sparse):
        trainer, batch = Trainer(workload), workload.batch(8)
        assert trainer.step(batch) > trainer.step(batch)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_loaded_weights_are_the_ones_trained(precision):
    first, second = (Trainer(classifier(), seed=seed, precision=precision) for seed in (1, 2))
    state, batch = first.state_dict(), classifier().batch(8)
    assert not torch.equal(state["0.weight"], second.state_dict()["0.weight"])
    second.load_state_dict(state)
    first.step(batch), second.step(batch)
    assert_close(second.state_dict(), first.state_dict(), rtol=0, atol=0)
    assert not torch.equal(state["0.weight"], first.state_dict()["0.weight"])


def test_keys_override_the_setup(monkeypatch):
    monkeypatch.setenv("STEPLAB_TEST", "old")
    resolved = Trainer(classifier(), Setup(batch=2, global_batch=9)).setup
    assert (resolved.accum, resolved.global_batch) == (4, 8)
    setup = Trainer(classifier(), resolved, accum=3, env={"STEPLAB_TEST": "new"}).setup
    assert (setup.batch, setup.global_batch, os.environ["STEPLAB_TEST"]) == (2, 6, "new")


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
@pytest.mark.parametrize("compile", ["none", "aot_eager"])
def test_weights_that_the_forward_pass_rewrites_stay_so(precision, compile):
    workload = tagger(
        model=lambda: nn.Sequential(nn.Embedding(11, 8, max_norm=1.0), nn.Linear(8, 1)),
        loss=lambda model, batch: model(batch[0]).mean() / 8,
    )
    data = batches(workload, 8)
    trainer = Trainer(workload, precision=precision, compile=compile)
    for batch in data:
        trainer.step(batch)
    expected = by_hand(workload, data)[0].state_dict()
    assert_close(trainer.state_dict(), expected, rtol=0.02, atol=0.02, check_dtype=False)


def test_masters_follow_a_script_and_keep_their_low_bits():
    trainer = Trainer(classifier(), precision="fp16")
    for batch in batches(classifier(), 8):
        trainer.step(batch)
    expected = trainer.checkpoint()["masters"]
    assert not torch.equal(expected["0.weight"], expected["0.weight"].half().float())
    with torch.no_grad():
        trainer.model[0].weight[0] = expected["0.weight"][0] = 3
    assert_close(trainer.checkpoint()["masters"], expected, rtol=0, atol=0)


def test_a_state_that_does_not_fit_changes_nothing():
    trainer = Trainer(classifier())
    before = trainer.state_dict()
    zeros = {name: value * 0 for name, value in before.items()}
    for load, state, words in [
        (trainer.load_state_dict, zeros | {"2.bias": torch.zeros(4)}, r"2.bias has shape \(4,\)"),
        (trainer.load_state_dict, zeros | {"extra": torch.zeros(4)}, "has no extra"),
        (trainer.load_state_dict, "weights.pt", "not str"),
        (trainer.load_checkpoint, "checkpoint.pt", "not come from Trainer.checkpoint"),
        (trainer.load_checkpoint, zeros, "use load_state_dict"),
        (trainer.load_checkpoint, Trainer(classifier(), optimizer="adam").checkpoint(), "Adam"),
    ]:
        with pytest.raises(InputError, match=words):
            load(state)
        assert_close(trainer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("changes", "keys", "error", "words"),
    [
        ({}, {"dp": 2}, InputError, "torchrun"),
        ({}, {"acum": 2}, InputError, "did you mean 'accum'"),
        ({}, {"batch": 3, "accum": 2}, InputError, "6 samples"),
        ({}, {"pp": 2}, InputError, "torchrun"),
        ({}, {"memory_limit": "lots"}, InputError, "4GB"),
        ({}, {"device": "cpu", "precision": "tf32"}, Unsupported, "CUDA"),
        ({}, {"compile": "inductor", "freezing": True}, Unsupported, "mode infer"),
        ({"model": nn.Tanh}, {}, Unsupported, "no trainable"),
        ({"model": lambda: nn.Linear(6, 3)}, {"recompute": True}, Unsupported, "no submodule"),
        ({"loss": lambda m, b: m(b["x"])}, {}, InputError, r"shape \(8, 3\)"),
        ({"loss": lambda m, b: 1.0}, {}, InputError, "not float"),
        ({"loss": lambda m, b: m(b["x"]).sum().detach()}, {}, InputError, "detached"),
        ({"loss": lambda m, b: (m(b["x"]).sum(), b["y"])}, {}, InputError, "one number"),
    ],
)
def test_clear_refusals(changes, keys, error, words):
    with pytest.raises(error, match=words):
        Trainer(classifier(**changes), **keys).step(classifier().batch(8))


def test_lamb_follows_the_formula():
    torch.manual_seed(0)
    expected = [torch.randn(4, 3, dtype=torch.float64), torch.zeros(3, dtype=torch.float64)]
    weights = [nn.Parameter(w.clone()) for w in expected]
    optimizer = Lamb(weights, lr=0.1, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.2)
    m, v = [0, 0], [0, 0]
    for t in (1, 2, 3):
        for i, w in enumerate(expected):
            g = weights[i].grad = torch.randn_like(w)
            m[i], v[i] = 0.8 * m[i] + 0.2 * g, 0.9 * v[i] + 0.1 * g * g
            r = m[i] / (1 - 0.8**t) / ((v[i] / (1 - 0.9**t)).sqrt() + 1e-3) + 0.2 * w
            w -= 0.1 * (w.norm() / r.norm() if w.any() else 1) * r
        optimizer.step()
        assert_close(weights, expected)

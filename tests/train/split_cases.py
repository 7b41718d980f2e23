"""Scenarios for a model that is spread over ranks. Each takes the setup keys of one layout."""

import copy
import io
import random
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset
from train_cases import Tagger, batches, by_hand, classifier, sgd, tagger, token_loss

from steplab import Trainer
from steplab.core.errors import InputError, Unsupported
from steplab.train.batches import map_tensors
from steplab.train.compiler import compile_stats
from steplab.train.lamb import Lamb

SAMPLES = 16


def build(workload, layout, **keys):
    return Trainer(workload, batch=2, global_batch=SAMPLES, **layout, **keys)


def step(trainer, batch):
    return trainer.step(map_tensors(lambda t: t.chunk(trainer.setup.dp)[trainer.replica], batch))


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def merged(named):
    """Over all ranks, whose copies of one tensor must have the same bits."""
    found = {}
    for part in from_all({name: value.detach().to_dense() for name, value in named}):
        for name, value in part.items():
            assert_close(found.setdefault(name, value), value, rtol=0, atol=0, equal_nan=True)
    return found


def agrees(workload, layout, data=None, tolerance=1e-5, **keys):
    data = data or batches(workload, SAMPLES)
    model, expected = by_hand(workload, data, keys.get("clip_norm"))
    trainer = build(workload, layout, **keys)
    losses = [step(trainer, batch) for batch in data]
    gradients, state = merged(trainer.whole_gradients()), from_all(trainer.state_dict())[0]
    weights = merged(trainer.whole_parameters())
    close = {"rtol": tolerance, "atol": tolerance, "check_dtype": False}
    assert_close(losses, expected, **close)
    named = dict(model.named_parameters())
    assert_close(gradients, {n: p.grad for n, p in named.items() if p.grad is not None}, **close)
    assert_close(weights, named, **close)
    assert_close(state, model.state_dict(), **close)
    assert list(state) == list(model.state_dict())
    assert trainer.parameter_count == sum(p.numel() for p in named.values())
    return trainer


def tied_padded_and_clipped(layout):
    trainer = agrees(tagger(), layout, clip_norm=0.05, barrier=True)
    assert (trainer.plan is not None) == (trainer.setup.schedule is not None) == ("pp" in layout)
    held = [p.to_local() if hasattr(p, "to_local") else p for p in trainer.parameters()]
    # Where the first stage is only the tied embedding, the last one holds every weight.
    holds_less = from_all(sum(p.numel() for p in held) < trainer.parameter_count)
    assert all(holds_less) if trainer.setup.shard == "fsdp" else any(holds_less)
    stepped = trainer.optimizer.param_groups[0]["params"]
    assert set(stepped) == set(trainer.parameters())
    if trainer.plan:  # what it does not hold takes no memory
        absent = set(trainer.model.parameters()) - set(trainer.parameters())
        assert any(from_all(bool(absent)))
        assert all(p.untyped_storage().nbytes() == 4 and p.grad is None for p in absent)
    assert set(trainer.optimizer.state) == set(trainer.parameters())


def scripts_draw_alike_within_a_replica(layout):
    def model():
        return nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(6, 6), nn.Dropout())))

    workload = classifier(model=model)
    trainer = build(workload, layout, mode="forward-backward")
    batch = workload.batch(SAMPLES // trainer.setup.dp)
    assert trainer.step(batch) != trainer.step(batch)
    draws = from_all((torch.rand(()).item(), random.random(), np.random.rand()))
    assert len(set(draws)) == trainer.setup.dp
    assert draws[trainer.rank] == draws[trainer.replica * trainer.setup.pp]


def stages_drop_out_independently(layout):
    def model():
        layers = [m for _ in range(2) for m in (nn.Linear(400, 400, bias=False), nn.Dropout())]
        for layer in layers[::2]:
            nn.init.eye_(layer.weight)
        return nn.Sequential(*layers)

    workload = classifier(
        model=model, batch=lambda n: torch.ones(n, 400), loss=lambda m, x: m(x).mean()
    )
    # It would be 2 if both stages drew the same mask.
    assert abs(step(build(workload, layout), workload.batch(SAMPLES)) - 1) < 0.2


def misuse_is_refused(layout):
    trainer = build(tagger(), layout)
    torch.manual_seed(trainer.rank)
    batch = tagger().batch(SAMPLES // trainer.setup.dp)
    with pytest.raises(InputError, match=r"ranks 0 and 1 .* different batches"):
        trainer.step(batch)
    step(trainer, batches(tagger(), SAMPLES)[0])
    for use in (lambda: trainer.model(batch[0]), trainer.model.state_dict):
        with pytest.raises(Unsupported, match="only this rank's weights"):
            use()


def copies_of_a_tied_weight_start_alike(layout):
    def model():
        torch.manual_seed(dist.get_rank())
        return Tagger()

    trainer = build(tagger(model=model), layout)
    step(trainer, batches(tagger(), SAMPLES)[0])
    merged(trainer.whole_parameters())


class UnusualParameters(Tagger):
    """A scalar, a single row, and parameters that are frozen, unused or in another format."""

    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.shift = nn.Parameter(torch.randn(1, 8))
        self.wide = nn.Parameter(torch.randn(8, dtype=torch.float64))
        self.spare = nn.Linear(2, 2)
        self.blocks[0].requires_grad_(False)
        self.blocks[1][0].spare = nn.Parameter(torch.ones(3))

    def forward(self, tokens):
        return super().forward(tokens) * self.temperature + self.shift + self.wide.float()


def odd_parameters_and_optimizers(layout):
    for optimizer in (
        lambda params: Lamb(params, lr=0.05),
        lambda params: torch.optim.AdamW(params, lr=0.01, weight_decay=0.5, foreach=True),
        lambda params: torch.optim.AdamW(params, lr=0.01, weight_decay=0.5, fused=True),
        lambda params: torch.optim.Adagrad(params, lr=0.05, eps=1e-3),
    ):
        agrees(
            tagger(model=UnusualParameters, optimizer=optimizer),
            layout,
            clip_norm=0.5,
            tolerance=1e-4,
        )


def sparse_table(layout):
    for tied in (False, True):
        workload = tagger(
            model=lambda tied=tied: Tagger(sparse=True, tied=tied),
            optimizer=lambda params: torch.optim.SGD(params, lr=0.1),
        )
        agrees(workload, layout, clip_norm=0.5)


def ranks_with_nothing_to_train(layout):
    def model():
        layers = [nn.Linear(6, 3), *(nn.Sequential(nn.Tanh(), nn.Softplus()) for _ in range(4))]
        return nn.Sequential(*layers)

    def schedule(optimizer):
        return torch.optim.lr_scheduler.ConstantLR(optimizer, factor=1.0)

    trainer = agrees(classifier(model=model, lr_schedule=schedule), layout, clip_norm=0.1)
    assert (trainer.optimizer is None) == (not list(trainer.parameters()))
    trainer.load_checkpoint(from_all(trainer.checkpoint())[0])


def other_modes(layout):
    (batch,) = batches(tagger(), SAMPLES, steps=1)
    model, (loss,) = by_hand(tagger(), [batch])
    for mode in ("infer", "forward-backward"):
        trainer = build(tagger(), layout, mode=mode)
        before = trainer.state_dict()
        assert_close([step(trainer, batch), step(trainer, batch)], [loss, loss])
        assert_close(trainer.state_dict(), before, rtol=0, atol=0)
    assert_close(
        merged(trainer.whole_gradients()), {n: p.grad for n, p in model.named_parameters()}
    )


def half_precisions(layout):
    workload = tagger(loss=lambda model, batch: token_loss(model, batch)[0] / 256)
    (batch,) = batches(workload, SAMPLES, steps=1)
    model, _ = by_hand(tagger(loss=lambda m, b: workload.loss(m, b) / 8), [batch])
    expected = {name: p.grad for name, p in model.named_parameters()}
    for precision in ("amp-fp16", "fp16", "amp-bf16", "bf16"):
        trainer = build(workload, layout, precision=precision)
        step(trainer, batch)
        gradients, weights = merged(trainer.whole_gradients()), merged(trainer.whole_parameters())
        assert trainer.skipped_steps == 0
        for name, wanted in expected.items():
            assert (gradients[name] - wanted).norm() < 0.05 * wanted.norm()
        assert_close(
            weights, dict(model.named_parameters()), rtol=0.01, atol=0.01, check_dtype=False
        )


class Steep(nn.Module):
    """One element of one gradient overflows, on the first stage."""

    def __init__(self):
        super().__init__()
        self.root = nn.Parameter(torch.tensor([1.0, 1, 1, 1, 1, 0]))
        self.layers = nn.Sequential(
            nn.Linear(6, 9), nn.Linear(9, 9), nn.Linear(9, 9), nn.Linear(9, 3)
        )

    def forward(self, x):
        return self.layers(x + self.root.sqrt()) / 64


def overflow_in_one_place(layout):
    trainer = build(classifier(model=Steep), layout, precision="fp16")
    before = trainer.state_dict()
    step(trainer, batches(classifier(), SAMPLES)[0])
    assert trainer.skipped_steps == 1
    assert_close(trainer.state_dict(), before, rtol=0, atol=0)


def buffers_follow_first(layout):
    def model():
        return nn.Sequential(*(m for _ in range(3) for m in (nn.Linear(6, 6), nn.BatchNorm1d(6))))

    trainer = build(classifier(model=model), layout, mode="forward-backward")
    (batch,) = batches(classifier(), SAMPLES, steps=1)
    step(trainer, batch)
    torch.manual_seed(0)
    plain = model()
    for rows in batch["x"].chunk(trainer.setup.dp)[0].split(2):
        plain(rows)
    assert_close(merged(trainer.named_buffers()), dict(plain.named_buffers()), rtol=1e-4, atol=1e-4)


def compiled_and_recomputed(layout):
    agrees(tagger(), layout, recompute=True)
    before = compile_stats()[1]
    agrees(tagger(), layout, recompute=True, compile="aot_eager")
    assert compile_stats()[1] > before


def grouped(params):
    """By position, so that a group lies on one stage."""
    groups = [
        {"params": params[:1], "lr": 0.03},
        {"params": params[1:-1]},
        {"params": params[1:][-1:]},
    ]
    return torch.optim.AdamW(groups, lr=0.01)


def one_cycle(optimizer):
    return torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.05, 0.01, 0.02], total_steps=6)


def through_a_file(trainer):
    file = io.BytesIO()
    torch.save(trainer.checkpoint(), file)
    return torch.load(io.BytesIO(from_all(file.getvalue())[0]), weights_only=True)


def resumes_under_another_layout(layout):
    workload = tagger(optimizer=grouped, lr_schedule=one_cycle)
    data = batches(workload, SAMPLES, steps=5)
    torch.manual_seed(0)
    model = workload.model()
    optimizer = grouped(list(model.parameters()))
    schedule = one_cycle(optimizer)
    for batch in data:
        optimizer.zero_grad()
        torch.div(*token_loss(model, batch)).backward()
        optimizer.step()
        schedule.step()
    state, ddp = None, {"dp": dist.get_world_size()}
    for seed, (keys, part) in enumerate([(layout, data[:2]), (ddp, data[2:3]), (layout, data[3:])]):
        trainer = build(workload, keys, seed=seed)
        if state:
            trainer.load_checkpoint(state)
        for batch in part:
            step(trainer, batch)
        state = through_a_file(trainer)
    assert_close(state["weights"], dict(model.state_dict()), rtol=1e-4, atol=1e-4)
    assert trainer.steps == 5


def shuffled_epochs(epochs, start=None, **layout):
    """A user's script, which leaves all seeding to the Trainer."""
    workload = tagger()
    trainer = Trainer(workload, batch=2, accum=4, **layout)
    loader = DataLoader(TensorDataset(*workload.batch(24)), 8, shuffle=True)
    if start:
        trainer.load_checkpoint(start)
    for _ in range(epochs):
        for batch in loader:
            trainer.step(batch)
    return trainer.checkpoint()


def resumes_bit_for_bit(layout):
    def loss(model, batch):
        total, count = token_loss(model, batch)
        return total * F.dropout(torch.ones(9)).sum(), count

    trainer = build(tagger(loss=loss, optimizer=grouped), layout, precision="fp16")
    data = batches(tagger(), SAMPLES, steps=8)
    for batch in data[:6]:
        step(trainer, batch)
    state, skipped = through_a_file(trainer), trainer.skipped_steps
    assert 0 < skipped < 6
    ends = []
    for _ in range(2):
        losses = [step(trainer, batch) for batch in data[6:]]
        end = through_a_file(trainer)
        ends.append((losses, end["masters"], end["optimizer"]["state"], end["loss_scale"]))
        trainer.load_checkpoint(state)
    assert_close(*ends, rtol=0, atol=0)


def loads_weights_or_refuses(layout):
    trainer = build(tagger(), layout)
    torch.manual_seed(5)
    weights = Tagger().state_dict()
    trainer.load_state_dict(weights)
    trainer.load_state_dict(trainer.state_dict())
    wrong = copy.deepcopy(through_a_file(trainer))
    wrong["weights"] = {name: value * 0 for name, value in weights.items()}
    wrong["weights"]["head.bias"] = torch.zeros(3)
    with pytest.raises(InputError, match=r"head.bias has shape \(3,\)"):
        trainer.load_checkpoint(wrong)
    del wrong["weights"]["head.bias"]
    with pytest.raises(InputError, match=r"lacks head\.bias"):
        trainer.load_state_dict(wrong["weights"])
    assert_close(from_all(trainer.state_dict())[0], weights, rtol=0, atol=0)


def blocks_of(count=4):
    return nn.ModuleList(nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(count))


def one_block_at_a_time(layout):
    whole = []

    def count(module, _):
        whole.append(sum(not hasattr(b[0].weight, "to_local") for b in trainer.model.blocks))

    trainer = build(tagger(), layout)
    for block in trainer.model.blocks:
        block[0].register_forward_pre_hook(count)
    step(trainer, batches(tagger(), SAMPLES)[0])
    assert set(whole) == {1}


def blocks_that_ranks_skip_or_repeat(layout):
    def loss(model, batch):
        terms = []
        for x, y, route in zip(batch["x"], batch["y"], batch["route"].tolist(), strict=True):
            for index in (index for index in route if index >= 0):
                x = model[index](x)
            terms.append(F.cross_entropy(x, y))
        return sum(terms), len(terms)

    def batch(n):
        return classifier().batch(n) | {"route": torch.randint(-1, 3, (n, 3))}

    workload = classifier(model=blocks_of, loss=loss, batch=batch)
    data = batches(workload, SAMPLES)
    data[0]["route"][: SAMPLES // 2] = -1
    data[2]["route"].clamp_(max=1)[-1] = 3
    agrees(workload, layout, data)
    agrees(workload, layout, data, recompute=True)


def weights_used_outside_their_block(layout):
    def loss(model, batch):
        x = model[1][0](model[0](batch["x"]))
        with torch.no_grad():
            target = model[3](x)
        x = torch.utils.checkpoint.checkpoint(model[2], x, use_reentrant=False)
        return F.mse_loss(x, target) + model[0][0].weight.square().sum()

    def penalty(model, batch):
        x = batch["x"].clone().requires_grad_()
        (slope,) = torch.autograd.grad(model[1](model[0](x)).sum(), x, create_graph=True)
        return slope.square().mean()

    agrees(classifier(model=blocks_of, loss=loss), layout)
    with warnings.catch_warnings(action="ignore"):
        agrees(classifier(model=blocks_of, loss=penalty), layout)


def channels_last(layout):
    def model():
        return nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 3, 3), nn.Flatten())

    def batch(n):
        return {"x": torch.randn(n, 2, 5, 5), "y": torch.randint(3, (n,))}

    agrees(classifier(model=model, batch=batch, optimizer=sgd), layout, channels_last=True)


def hooks_and_freezing_that_cannot_be_followed(layout):
    def unfreezing(model, batch):
        loss = token_loss(model, batch)
        positive = bool(loss[0] > 0)  # from here on the loss runs as written
        if positive and trainer.steps:
            model.head.weight.requires_grad_(False)
        return loss

    def uneven(model, batch):
        model.head.bias.requires_grad_(trainer.replica == 0)
        return token_loss(model, batch)

    def late_hook():
        if "pp" in layout:
            trainer.model.embed.weight.register_hook(torch.sign)
        else:
            trainer.model.embed.weight.register_post_accumulate_grad_hook(lambda _: None)

    (batch,) = batches(tagger(), SAMPLES, steps=1)
    trainer = build(tagger(), layout)
    step(trainer, batch)
    late_hook()
    with pytest.raises(Unsupported, match=r"embed.weight .* hook"):
        step(trainer, batch)
    trainer = SimpleNamespace(steps=0, replica=0)  # for the passes that come before any step
    trainer = build(tagger(loss=unfreezing if "pp" in layout else uneven), layout)
    with pytest.raises(Unsupported, match=r"freezes embed.weight|bias is frozen on some"):
        step(trainer, batch), step(trainer, batch)


def state_that_moves_on_in_one_stage(layout):
    class Warming(Tagger):
        waits = 2

        def forward(self, tokens):
            x = super().forward(tokens)
            if self.waits:
                self.waits -= 1
                return x / 2
            return x

    (batch,) = batches(tagger(), SAMPLES, steps=1)
    trainer = build(tagger(model=Warming), layout)
    step(trainer, batch)
    trainer.model.blocks[0].requires_grad_(False)
    with pytest.raises(Unsupported, match="state that it changes in one stage only"):
        step(trainer, batch)


def resumes_after_unfreezing(layout):
    def model():
        built = Tagger(tied=False)
        built.embed.requires_grad_(False)
        return built

    def started():
        trainer = build(tagger(model=model), layout)
        trainer.model.embed.requires_grad_(True)
        trainer.optimizer.add_param_group({"params": trainer.model.embed.weight, "lr": 0.5})
        return trainer

    first, second = batches(tagger(), SAMPLES, steps=2)
    trainer, resumed = started(), started()
    step(trainer, first)
    saved = through_a_file(trainer)
    assert saved["optimizer"]["groups"][1]["params"] == ["embed.weight"]
    resumed.load_checkpoint(saved)
    step(trainer, second), step(resumed, second)
    assert_close(through_a_file(resumed)["weights"], through_a_file(trainer)["weights"])


def refusals(layout):
    def late(model, batch):
        x = model[0](batch["x"])
        model.calls = getattr(model, "calls", 0) + 1  # a trial pass sees only the first call
        return (model[1][0](x) if model.calls > 1 else x).sum()

    def renormed():
        return nn.Sequential(nn.Embedding(11, 8, max_norm=0.1), nn.Linear(8, 1))

    for workload, words in [
        (classifier(model=blocks_of, loss=late), "inside its own forward"),
        (tagger(model=renormed, loss=lambda m, b: m(b[0]).sum()), "0.weight in place"),
        (classifier(parallelize=lambda model, group: None), "shards itself"),
        (classifier(optimizer=torch.optim.Adafactor), "Adafactor cannot step sharded"),
    ]:
        with pytest.raises(Unsupported, match=words):
            step(build(workload, layout), batches(workload, SAMPLES)[0])

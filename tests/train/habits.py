"""Picks a random model with unusual habits, and a setup, and compares a Trainer with a plain loop.

The habits are things such as hooks, counters and freezing. Under torchrun on two ranks, given a
folder and optionally a range of seeds, it writes each seed's outcome to FOLDER/RANK.
"""

import copy
import json
import os
import random
import sys
import traceback
import warnings
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

from steplab import InputError, Trainer, Unsupported, Workload

WIDTH, BATCH, STEPS = 8, 2, 4
PARAMETERS = ["masking hook", "clamping hook", "post hook", "attribute", "subclass", "tied"]
STATE = ["counter", "rebound", "in place", "nested", "generator", "buffer", "record", "frozen ema"]
DATA = ["words", "boxes", "numbers", "array", "class weights", "input in place"]
FREEZING = ["unfrozen", "new group", "unfrozen by loss", "unfrozen by block", "frozen later"]
HABITS = [*PARAMETERS, *STATE, *DATA, *FREEZING, "backward hook", "late hook", "closure"]
SPREADS = [
    {"dp": 2},
    {"dp": 2, "allreduce": "single"},
    {"dp": 2, "shard": "fsdp"},
    {"pp": 2, "schedule": "1f1b", "cuts": "blocks.2"},
    {"dp": 2, "shard": "fsdp"},
    {"pp": 2, "schedule": "zero-bubble", "cuts": "blocks.2"},
]
TOLERANCES = {"fp32": 1e-4, "amp-fp16": 0.02, "fp16": 0.02, "amp-bf16": 0.03, "bf16": 0.03}
SEEDS = range(len(HABITS))


@dataclass
class Drawn:
    habits: set[str]
    keys: dict

    def may_refuse(self, message):
        """Only a pipeline and FSDP may, and only for these causes."""
        if "shard" in self.keys:
            return "frozen ema" in self.habits and "ema in place" in message
        causes = {
            "has a gradient hook": {"tied", "late hook"} <= self.habits,
            "inside the batch's ndarray": "array" in self.habits,
            "after the assignment to calls": "counter" in self.habits,
            "after the variable unfreezes": "unfrozen by block" in self.habits,
        }
        return "pp" in self.keys and any(w in message for w, found in causes.items() if found)


def draw(seed, ranks):
    rng = random.Random(seed)
    habits = {HABITS[seed % len(HABITS)], *rng.sample(HABITS, 5)}
    keys = {
        "accum": rng.choice([1, 2, 2]),
        "recompute": rng.random() < 0.5,
        "precision": rng.choice(["fp32", "fp32", "fp32", "fp16", *TOLERANCES]),
        "clip_norm": rng.choice([None, 0.1]),
    }
    if ranks > 1:
        keys |= SPREADS[seed % len(SPREADS)]
    return Drawn(habits, keys | ({"accum": 2} if "pp" in keys else {}))


class Slow(nn.Parameter):
    pass


class Block(nn.Module):
    def __init__(self, habits):
        super().__init__()
        self.habits = frozenset(habits)
        self.inner, self.gain = nn.Linear(WIDTH, WIDTH), nn.Parameter(torch.ones(WIDTH))
        self.calls, self.mean, self.total = 0, None, torch.zeros(WIDTH)
        self.stats = {"sums": [torch.zeros(WIDTH)], "seen": []}
        self.record = SimpleNamespace(calls=0)
        self.generator = torch.Generator().manual_seed(3)
        self.register_buffer("scale", torch.ones(()))
        self.ema = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)
        self.unfreezes = 0
        self.mark_parameters()

    def mark_parameters(self):
        habits, inner = self.habits, self.inner
        if "subclass" in habits:
            self.gain = Slow(self.gain.detach())
        if "attribute" in habits:
            inner.bias.rate = 3.0
        if "masking hook" in habits:
            inner.weight.register_hook(torch.triu)
        if "clamping hook" in habits:
            self.gain.register_hook(lambda grad: grad.clamp(-0.002, 0.002))
        if "post hook" in habits:
            inner.bias.register_post_accumulate_grad_hook(halve_and_clamp)
        if "backward hook" in habits:
            inner.register_full_backward_hook(weaken)

    def forward(self, x):
        if self.unfreezes:
            self.unfreezes -= 1
            self.inner.requires_grad_(not self.unfreezes)
        y = self.inner(x).tanh() * self.gain
        return x + y * self.factor(y.detach().float().mean(0)).to(y.dtype)

    def factor(self, mean):
        habits, factor = self.habits, torch.ones(WIDTH)
        if "counter" in habits:
            self.calls += 1
            factor = factor + 0.1 * self.calls
        if "record" in habits:
            self.record.calls += 1
            factor = factor - 0.05 * self.record.calls
        if "rebound" in habits:
            self.mean = mean if self.mean is None else (self.mean + mean) / 2
            factor = factor + self.mean
        if "in place" in habits:
            factor = factor + self.total.mul_(0.5).add_(mean)
        if "nested" in habits:
            self.stats["seen"].append(mean)
            factor = factor + self.stats["sums"][0].add_(mean) / len(self.stats["seen"])
        if "generator" in habits:
            factor = factor * (0.5 + torch.rand(WIDTH, generator=self.generator))
        if "buffer" in habits:
            factor = factor * self.scale.mul_(0.875)
        if "frozen ema" in habits:
            factor = factor + self.ema.data.mul_(0.5).add_(0.25)
        return factor


def halve_and_clamp(parameter):
    parameter.grad.mul_(0.5).clamp_(max=0.004)


def weaken(module, grad_input, grad_output):
    return tuple(None if grad is None else grad * 0.25 for grad in grad_input)


class Net(nn.Module):
    def __init__(self, habits):
        super().__init__()
        self.habits, self.calls = frozenset(habits), 0
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block(habits) for _ in range(4))
        self.head = nn.Linear(WIDTH, WIDTH)
        if "tied" in habits:
            self.head.weight = self.stem.weight
        self.stem.requires_grad_("unfrozen" not in habits)
        self.blocks[0].requires_grad_("new group" not in habits)
        self.blocks[0].ema.requires_grad_(False)
        self.blocks[3].inner.requires_grad_("unfrozen by loss" not in habits)
        if "unfrozen by block" in habits:
            self.blocks[1].unfreezes = 2
            self.blocks[1].inner.requires_grad_(False)

    def forward(self, x):
        if "input in place" in self.habits:
            x.mul_(0.5).add_(0.25)
        h = self.stem(x)
        for block in self.blocks:
            h = block(h)
        return self.head(h + x)


def make_batch(habits, n):
    x, y = torch.randn(n, WIDTH), torch.randn(n, WIDTH)
    signs = [int(value > 0) for value in y[:, 0].tolist()]
    extras = {
        "words": [{"words": ["w"] * 2, "note": "rare" if sign else None} for sign in signs],
        "boxes": list(torch.rand(n, 4, 4).unbind()),  # as many rows as a step has samples
        "numbers": [0.5 + sign for sign in signs],
        "array": np.array(signs) + 1.0,
        "class weights": [0.25, 0.5, 1.0, 2.0],  # and as many items
    }
    return {"x": x, "y": y} | {key: extras[key] for key in extras if key in habits}


def loss_of(model, batch):
    errors = (model(batch["x"]).float() - batch["y"]).square().mean(1) / 8
    if "unfrozen by loss" in model.habits:
        model.calls += 1
        model.blocks[3].inner.requires_grad_(model.calls > 1)
    weights = [1.0] * len(errors)
    for key, weight_of in [
        ("words", lambda item: 2.0 if item["note"] else 0.5),
        ("boxes", lambda boxes: 2 * boxes[-1].mean()),
        ("numbers", float),
        ("array", float),
    ]:
        if key in batch:
            weights = [w * weight_of(item) for w, item in zip(weights, batch[key], strict=True)]
    total = sum(error * weight for error, weight in zip(errors, weights, strict=True))
    return total / len(errors) * batch.get("class weights", [1.0])[-1] / 2


def optimizer_of(parameters, habits):
    def rate(parameter):
        return 0.2 * getattr(parameter, "rate", 1.0) * (0.1 if isinstance(parameter, Slow) else 1)

    chosen = [p for p in parameters if p.requires_grad or "new group" not in habits]
    return torch.optim.SGD([{"params": [p], "lr": rate(p)} for p in chosen], lr=0.3, momentum=0.5)


def workload_of(habits):
    built = []

    def model():
        built[:] = [Net(habits)]
        return built[0]

    def optimizer(parameters):
        return optimizer_of(built[0].parameters() if "closure" in habits else parameters, habits)

    return Workload(model, lambda n: make_batch(habits, n), loss_of, optimizer)


def between_steps(step, habits, named, optimizer):
    """What a script does to the parameters that it can see."""

    def within(prefix):
        return [p for name, p in named if name.startswith(prefix) and not name.endswith("ema")]

    if step == 1 and "unfrozen" in habits:
        for parameter in within("stem."):
            parameter.requires_grad_(True)
    if step == 1 and "late hook" in habits:
        for parameter in within("stem.weight") + within("blocks.2.inner.weight"):
            if parameter.requires_grad:
                parameter.register_hook(torch.tril)
    if step == 2 and "new group" in habits and (new := within("blocks.0.")):
        unfrozen = [parameter.requires_grad_(True) for parameter in new]
        if optimizer:
            optimizer.add_param_group({"params": unfrozen})
    if step >= 2 and "frozen later" in habits:
        for parameter in within("blocks.2."):
            parameter.requires_grad_(step > 2 and parameter.ndim > 1)


def rows(batch, start):
    fixed = "class weights"
    return {
        k: v if k == fixed else copy.deepcopy(v[start : start + BATCH]) for k, v in batch.items()
    }


def plain_loop(drawn, start, data):
    """A model for each replica. They get the first one's state after each step."""
    habits, keys = drawn.habits, drawn.keys
    dtype = {"bf16": torch.bfloat16}.get(keys["precision"], torch.float32)
    models = [Net(habits).to(dtype) for _ in data[0]]
    for model in models:
        model.load_state_dict(start)
    optimizer = optimizer_of(models[0].parameters(), habits)
    for step, batches in enumerate(data):
        for model, batch in zip(models, batches, strict=True):
            model.zero_grad()
            own = optimizer if model is models[0] else None
            between_steps(step, habits, list(model.named_parameters()), own)
            for first in range(0, BATCH * keys["accum"], BATCH):
                part = rows(batch, first)
                part |= {key: part[key].to(dtype) for key in ("x", "y")}
                part |= {"boxes": [b.to(dtype) for b in part["boxes"]]} if "boxes" in part else {}
                with torch.autocast("cpu", enabled=keys["precision"] == "amp-bf16"):
                    loss = loss_of(model, part)
                (loss / keys["accum"]).backward()
        for twins in zip(*(model.parameters() for model in models), strict=True):
            grads = [twin.grad for twin in twins if twin.grad is not None]
            twins[0].grad = sum(grads) / len(models) if grads else None
        if keys["clip_norm"]:
            nn.utils.clip_grad_norm_(models[0].parameters(), keys["clip_norm"])
        optimizer.step()
        for model in models[1:]:
            model.load_state_dict(models[0].state_dict())
    return models[0].state_dict()


def from_first(value):
    values = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(values)
    return values[0]


def compare(drawn):
    """Returns "same" or "refused", and fails on anything else."""
    habits, keys = drawn.habits, drawn.keys
    torch.manual_seed(1)
    replicas = range(keys.get("dp", 1))
    data = [[make_batch(habits, BATCH * keys["accum"]) for _ in replicas] for _ in range(STEPS)]
    try:
        trainer = Trainer(workload_of(habits), batch=BATCH, device="cpu", **keys)
        start = from_first(trainer.state_dict())
        for step, batches in enumerate(data):
            between_steps(step, habits, list(trainer.named_parameters()), trainer.optimizer)
            trainer.step(copy.deepcopy(batches[trainer.replica]))
    except (Unsupported, InputError) as error:
        if drawn.may_refuse(str(error)):
            return "refused"
        raise
    own = trainer.state_dict()
    assert trainer.skipped_steps == 0
    expected = plain_loop(drawn, start, data)
    for name, value in own.items():
        truth, bf16 = expected[name].float(), value.dtype == torch.bfloat16
        rounding = torch.finfo(value.dtype).eps * truth.norm() * (0.5 if bf16 else 1)
        allowed = TOLERANCES[keys["precision"]] * (truth - start[name]).norm() + rounding
        assert (value - truth).norm() <= allowed, f"{name} differs for {drawn}"
    return "same"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    outcomes = {}
    for seed in range(*map(int, sys.argv[2:])) if sys.argv[2:] else SEEDS:
        try:
            outcomes[seed] = compare(draw(seed, ranks=2))
        except Exception:
            outcomes[seed] = f"{draw(seed, ranks=2)}\n{traceback.format_exc()}"
        Path(sys.argv[1], os.environ["RANK"]).write_text(json.dumps(outcomes))

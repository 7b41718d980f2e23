"""Every timed step gets an unchanged batch, even if the previous step changed it in place."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import steplab
from steplab.run.worker.feeds import feed_for

CHANGES = {
    "in place": lambda batch, step: batch["x"].mul_(3),
    "through data": lambda batch, step: batch["x"].data.mul_(3),
    "through numpy": lambda batch, step: batch["x"].numpy().fill(7),
    "only later": lambda batch, step: step > 3 and batch["x"].add_(1),
    "an entry": lambda batch, step: batch.update(x=batch["x"] * 3),
    "a list": lambda batch, step: batch["ids"].pop(),
    "inside an object": lambda batch, step: batch["graph"].edges.add_(1),
}


def make(n):
    return {"x": torch.rand(n, 2), "ids": [1, 2], "graph": SimpleNamespace(edges=torch.arange(3))}


def batches_seen(change, accum, loader=None):
    seen = []

    def loss(model, batch):
        seen.append((batch, repr(batch)))
        change(batch, trainer.steps)
        return model(batch["x"]).mean()

    workload = steplab.Workload(lambda: nn.Linear(2, 1), make, loss, loader=loader)
    trainer = steplab.Trainer(workload, accum=accum, device="cpu")
    feed = feed_for(workload, trainer)
    for _ in range(6 * accum):
        trainer.step(micro_batches=[feed.next()])
    return zip(*seen, strict=True)


@pytest.mark.parametrize("accum", [1, 3])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_does_not_reach_the_next_step(name, accum):
    _, texts = batches_seen(CHANGES[name], accum)
    assert texts == texts[:accum] * 6


def test_nor_the_next_epoch_of_batches_in_memory():
    _, texts = batches_seen(CHANGES["in place"], accum=1, loader=[make(8), make(8)])
    assert texts == texts[:2] * 3


def test_a_batch_that_is_left_alone_is_never_copied():
    batches, _ = batches_seen(lambda batch, step: None, accum=1)
    assert all(batch is batches[0] for batch in batches)


def test_bench_times_a_model_that_normalises_in_place():
    workload = steplab.Workload(
        lambda: nn.Linear(4, 1),
        lambda n: torch.rand(n, 4),
        lambda model, x: model(x.div_(1e-4)).square().mean(),
    )
    result = steplab.bench(workload, steps=20, store=None, device="cpu")
    assert result.status == "ok", result.reason

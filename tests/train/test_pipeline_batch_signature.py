"""A batch's strings and numbers: those that the loss reads select the graph, and others do not."""

import copy
import dataclasses
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from steplab.train.pipeline.batch_signature import BatchScalars, signature_of

WORKLOAD = """
import itertools, torch, steplab
from torch import nn

def workload(reads="nothing"):
    numbers = itertools.count()

    def batch(n):
        ids = [f"clip{torch.randint(10**9, ())}" for _ in range(n)]
        return {"x": torch.randn(n, 8), "id": ids, "task": ["a", "b"][torch.randint(2, ())]}

    def loss(model, batch):
        x = batch["x"]
        if reads == "task":
            x = x * (3 if batch["task"] == "a" else 1)
        if reads == "id":
            x = x * int(batch["id"][0][4:]) / 1e9
        return model(x).square().mean()

    model = lambda: nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 1))
    return steplab.Workload(model, batch, loss, loader=lambda n: (batch(n) for _ in numbers))
"""


def swallowed(scalar):
    with suppress(Exception):
        scalar.upper()


USES = [
    ("cat", lambda scalar: scalar == "dog"),
    ("cat", lambda scalar: scalar in {"dog"}),
    ("cat", lambda scalar: scalar in "dogs"),
    ("cat", lambda scalar: isinstance(scalar, str) and scalar.startswith("d")),
    ("cat", lambda scalar: re.match("d", scalar)),
    ("cat", lambda scalar: f"{scalar}"),
    ("cat", lambda scalar: "a" + scalar),
    ("cat", bool),
    ("cat", copy.deepcopy),
    ("cat", swallowed),
    (b"cat", len),
    (Path("cat"), os.fspath),
    (3, range),
    (3, lambda scalar: torch.ones(2) * scalar),
    (0.5, lambda scalar: 1 - scalar),
    (np.float32(0.5), np.exp),
]


def is_unread(scalar, use):
    scalars = BatchScalars(signature_of([scalar, "fixed"]))
    return scalars.prove_unread([scalar, "fixed"], {0}, lambda batch: use(batch[0]) is ... or True)


@pytest.mark.parametrize(("scalar", "use"), USES)
def test_every_use_of_a_scalar_is_noticed(scalar, use):
    use(scalar)
    assert not is_unread(scalar, use)
    assert is_unread(scalar, lambda scalar: [scalar, isinstance(scalar, str), scalar is None])


def test_all_but_scalars_are_part_of_the_structure():
    @dataclasses.dataclass
    class Sample:
        name: str

        def __post_init__(self):
            self.is_cat = self.name.startswith("cat")

    assert signature_of(Sample("cat 1")).structure == signature_of(Sample("cat 2")).structure
    pairs = [(Sample("cat"), Sample("dog")), (True, False), (None, "a"), (1, 1.0), ("a", ["a"])]
    for one, other in [*pairs, (torch.Size([1]), torch.Size([2]))]:
        assert signature_of([one]).structure != signature_of([other]).structure


@pytest.mark.slow
def test_only_scalars_that_are_read_cost_recordings(cli):
    name = f"{cli.write('labelled.py', WORKLOAD)}:workload"
    flags = "--arg", "reads=nothing,task,id", "--pp", 2, "--accum", 6, "--oversubscribe"
    assert [result["status"] for result in cli.results("check", name, *flags)] == ["ok"] * 3
    timed = cli.results("bench", name, *flags, "--warmup", 4, "--steps", 2)
    noted = [any("new recordings" in note for note in result["notes"]) for result in timed]
    assert noted == [False, False, True]

"""Strings and numbers in a batch: those that are read choose the graph, and the rest are free."""

import copy
import dataclasses
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch

from steplab.train.pipeline.forms import BatchLabels, form_of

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


def swallowed(label):
    with suppress(Exception):
        label.upper()


USES = [
    ("cat", lambda label: label == "dog"),
    ("cat", lambda label: label in {"dog"}),
    ("cat", lambda label: label in "dogs"),
    ("cat", lambda label: isinstance(label, str) and label.startswith("d")),
    ("cat", lambda label: re.match("d", label)),
    ("cat", lambda label: f"{label}"),
    ("cat", lambda label: "a" + label),
    ("cat", bool),
    ("cat", copy.deepcopy),
    ("cat", swallowed),
    (b"cat", len),
    (Path("cat"), os.fspath),
    (3, range),
    (3, lambda label: torch.ones(2) * label),
    (0.5, lambda label: 1 - label),
    (np.float32(0.5), np.exp),
]


def settled(label, use):
    labels = BatchLabels(form_of([label, "fixed"]))
    return labels.settle([label, "fixed"], {0}, lambda batch: use(batch[0]) is ... or True)


@pytest.mark.parametrize(("label", "use"), USES)
def test_every_use_of_a_label_is_noticed(label, use):
    use(label)
    assert not settled(label, use)
    assert settled(label, lambda label: [label, isinstance(label, str), label is None])


def test_what_is_not_a_label_is_part_of_the_frame():
    @dataclasses.dataclass
    class Sample:
        name: str

        def __post_init__(self):
            self.is_cat = self.name.startswith("cat")

    assert form_of(Sample("cat 1")).frame == form_of(Sample("cat 2")).frame
    pairs = [(Sample("cat"), Sample("dog")), (True, False), (None, "a"), (1, 1.0), ("a", ["a"])]
    for one, other in [*pairs, (torch.Size([1]), torch.Size([2]))]:
        assert form_of([one]).frame != form_of([other]).frame


def test_only_labels_that_are_read_cost_recordings(cli):
    name = f"{cli.write('labelled.py', WORKLOAD)}:workload"
    flags = "--arg", "reads=nothing,task,id", "--pp", 2, "--accum", 6, "--oversubscribe"
    assert [result["status"] for result in cli.results("check", name, *flags)] == ["ok"] * 3
    timed = cli.results("bench", name, *flags, "--warmup", 4, "--steps", 2)
    noted = [any("new recordings" in note for note in result["notes"]) for result in timed]
    assert noted == [False, False, True]

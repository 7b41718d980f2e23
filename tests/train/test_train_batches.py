"""Splitting keeps every container's type, and loses no sample."""

import random
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch

from steplab import Trainer, Workload

Pair = namedtuple("Pair", "a b")


@dataclass(frozen=True)
class Record:
    a: object
    b: object


CONTAINERS = [
    lambda a, b: (a, b),
    lambda a, b: [a, b],
    lambda a, b: {"a": a, "b": b},
    lambda a, b: OrderedDict(a=a, b=b),
    lambda a, b: defaultdict(list, a=a, b=b),
    lambda a, b: UserDict(a=a, b=b),
    lambda a, b: MappingProxyType({"a": a, "b": b}),
    Pair,
    Record,
]


def nest(rng, rows, depth):
    """The same nesting for the same random state, with `rows` of each tensor."""
    if depth == 0:
        tensor = torch.arange(60 * 2).view(60, 2) + rng.randrange(1000)
        return rng.choice([tensor[rows], tensor[rows, 0], torch.tensor(7), "text", None, 3])
    return rng.choice(CONTAINERS)(*(nest(rng, rows, rng.randrange(depth)) for _ in range(2)))


@pytest.mark.parametrize("seed", range(40))
def test_each_micro_batch_is_its_rows_of_the_batch(seed):
    size, accum = random.Random(seed).choices(range(1, 6), k=2)

    def make(start, stop):
        return torch.arange(start, stop), nest(random.Random(seed), slice(start, stop), 4)

    seen = []

    def loss(model, batch):
        seen.append(repr(batch))
        return model.weight.sum()

    workload = Workload(lambda: torch.nn.Linear(1, 1), lambda n: make(0, n), loss)
    whole = workload.batch(size * accum)
    Trainer(workload, batch=size, accum=accum, mode="infer", device="cpu").step(whole)
    assert seen == [repr(make(i * size, (i + 1) * size)) for i in range(accum)]
    assert repr(whole) == repr(workload.batch(size * accum))


def test_each_sample_s_string_follows_it_and_its_number_is_warned_of():
    seen = []

    def loss(model, batch):
        seen.append(batch)
        return model(batch["x"]).mean()

    trainer = Trainer(
        Workload(lambda: torch.nn.Linear(1, 1), lambda n: batch, loss), batch=2, accum=2
    )
    batch = {"x": torch.ones(4, 1), "ids": tuple("abcd"), "classes": ["p", "q"], "size": [3, 3]}
    trainer.step(batch)
    assert [each["ids"] for each in seen] == [("a", "b"), ("c", "d")]
    assert all(each["classes"] == ["p", "q"] and each["size"] == [3, 3] for each in seen)
    with pytest.warns(UserWarning, match="list of 4 numbers goes whole"):
        trainer.step(batch | {"lengths": [1, 2, 3, 4]})

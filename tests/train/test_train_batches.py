"""Splitting keeps every container's type, and loses no sample."""

import random
from collections import OrderedDict, UserDict, defaultdict, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch

from steplab import InputError, Trainer, Workload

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


def micro_batches(make, batch, size=2):
    seen = []

    def loss(model, batch):
        seen.append(batch)
        return model.weight.sum()

    Trainer(Workload(lambda: torch.nn.Linear(1, 1), make, loss), batch=size, accum=2).step(batch)
    return seen


def only_tensors(n):
    return {"x": torch.ones(n, 1)}


CLEAR = [
    list("abcd"),
    ("a", None, "c", None),
    [["a"], ["b"] * 4, [], ["d", "e"]],
    [{"id": index} for index in range(4)],
    [torch.ones(rows, 4) for rows in (4, 1, 0, 4)],
    np.array(list("abcd")),
]
AMBIGUOUS = [
    [1, 2, 3, 4],
    np.arange(4),
    list(torch.arange(16).view(4, 4)),
    [list("abcd"), list("efgh"), list("ijkl"), list("mnop")],
]


@pytest.mark.parametrize("items", CLEAR + AMBIGUOUS)
def test_a_list_that_grows_with_the_workload_s_batch_follows_its_samples(items):
    seen = micro_batches(lambda n: {"x": torch.ones(n), "l": items[:n]}, {"l": items})
    assert repr([each["l"] for each in seen]) == repr([items[:2], items[2:]])


@pytest.mark.parametrize("items", [list("abcd"), [1, 2, 3, 4], np.arange(4)])
def test_a_list_that_is_as_long_by_chance_stays_whole(items):
    def make(n):
        return only_tensors(n) | {"l": items}

    assert repr([each["l"] for each in micro_batches(make, make(4))]) == repr([items, items])


def test_a_fixed_list_of_tensors_is_cut_inside():
    def make(n):
        return [torch.arange(n), torch.arange(n) + 10]

    assert [list(map(int, each)) for each in micro_batches(make, make(2), 1)] == [[0, 10], [1, 11]]


@pytest.mark.parametrize("items", CLEAR)
def test_a_list_that_the_workload_does_not_show_is_cut_if_that_is_clear(items):
    seen = micro_batches(only_tensors, only_tensors(4) | {"l": items, "size": [3, 3]})
    assert repr([each["l"] for each in seen]) == repr([items[:2], items[2:]])
    assert [each["size"] for each in seen] == [[3, 3]] * 2


@pytest.mark.parametrize("items", AMBIGUOUS)
def test_otherwise_it_is_refused(items):
    with pytest.raises(InputError, match=r"batch\['l'\] is ambiguous"):
        micro_batches(only_tensors, only_tensors(4) | {"l": items})


def test_asking_the_workload_draws_nothing_from_the_script_s_generators():
    own = torch.Generator().manual_seed(0)

    def make(n):
        return {"x": torch.rand(n, generator=own) + torch.rand(n), "ids": list(range(n))}

    def loss(model, batch):
        return model.weight.sum()

    trainer = Trainer(Workload(lambda: torch.nn.Linear(1, 1), make, loss), batch=2, accum=2)
    batch = make(4)
    before = torch.cat([own.get_state(), torch.get_rng_state()])
    trainer.step(batch)
    assert torch.equal(torch.cat([own.get_state(), torch.get_rng_state()]), before)


@pytest.mark.parametrize(
    "extra",
    [
        lambda n: SimpleNamespace(weights=torch.ones(n)),
        lambda n: dict.fromkeys(range(n), "name"),
        lambda n: ["caption"] * 3 * n,
    ],
    ids=["object", "dict by sample", "three for each sample"],
)
def test_samples_data_that_cannot_be_cut_is_refused(extra):
    def make(n):
        return only_tensors(n) | {"l": extra(n)}

    with pytest.raises(InputError, match=r"batch\['l'\].* cannot be cut"):
        micro_batches(make, make(4))


def test_an_object_that_is_as_long_by_chance_goes_to_every_micro_batch():
    graph = SimpleNamespace(edges=torch.ones(4))

    def make(n):
        return only_tensors(n) | {"l": graph}

    assert [each["l"] is graph for each in micro_batches(make, make(4))] == [True, True]

"""The loss really runs through the backend that was asked for."""

import pytest
import torch
import train_backends
from torch.testing import assert_close
from train_cases import assert_same_training, batches, by_hand, classifier, tagger

from steplab import InputError, Setup, Trainer
from steplab.train.compiler import backend_names, check_compile, compile_stats

INDUCTOR = {
    "compile": "inductor",
    "compile_mode": "lite",
    "compile_options": {"max_fusion_size": 8},
}


@pytest.mark.parametrize(
    "keys", [{"compile": "aot_eager"}, pytest.param(INDUCTOR, marks=pytest.mark.slow)]
)
def test_compiled_step_equals_the_plain_loop(keys):
    data, (seconds, graphs) = batches(tagger(), 8), compile_stats()
    trainer = Trainer(tagger(), batch=4, accum=2, **keys)
    losses = [trainer.step(batch) for batch in data]
    assert_same_training(trainer, losses, *by_hand(tagger(), data))
    assert compile_stats()[0] > seconds
    assert compile_stats()[1] == graphs + 1


@pytest.mark.slow
def test_freezing_follows_loaded_weights():
    batch = classifier().batch(8)
    frozen = Trainer(classifier(), mode="infer", compile="inductor", freezing=True)
    other = Trainer(classifier(), mode="infer", seed=1)
    first = frozen.step(batch)
    with torch.no_grad():
        frozen.model[0].weight.data = torch.zeros(16, 6)
    assert frozen.step(batch) == first
    frozen.load_state_dict(other.state_dict())
    assert_close(frozen.step(batch), other.step(batch))


def test_backend_from_a_file():
    batch = classifier().batch(8)
    doubled = Trainer(classifier(), compile=f"{train_backends.__file__}:doubling")
    assert_close(doubled.step(batch), 2 * Trainer(classifier()).step(batch))


def test_mode_and_options_reach_a_backend_together():
    keys = {"compile_mode": "max-autotune", "compile_options": {"level": 3}}
    trainer = Trainer(classifier(), compile="train_backends:with_keywords", **keys)
    trainer.step(classifier().batch(8))
    assert train_backends.keywords == [{"mode": "max-autotune", "options": {"level": 3}}]


def test_many_trainers_each_get_a_static_graph():
    train_backends.graphs.clear()
    for size in range(2, 12):
        Trainer(classifier(), compile="train_backends:counting").step(classifier().batch(size))
    assert len(train_backends.graphs) == 10
    assert not any("SymInt" in graph.code for graph in train_backends.graphs)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"compile": "inducter"}, "did you mean 'inductor'"),
        ({"compile": "missing.py:backend"}, "missing.py"),
        ({"compile": "train_backends:countin"}, "countin"),
        ({"compile": "train_backends:graphs"}, "must be a function"),
        ({"compile": "train_backends:counting", "compile_options": {"a": 1}}, "compile_options"),
        ({"compile": "aot_eager", "compile_mode": "max-autotune"}, "compile_mode"),
        ({"compile": "inductor", "compile_options": {"max_autotun": True}}, "'max_autotune'"),
        ({"compile": "inductor", "compile_options": {"max_autotune": "x"}}, "bool"),
    ],
)
def test_bad_compile_keys(keys, words):
    with pytest.raises(InputError, match=words):
        check_compile(Setup.read(keys))


def test_backend_names():
    assert {"none", "eager", "aot_eager", "inductor"} <= set(backend_names())

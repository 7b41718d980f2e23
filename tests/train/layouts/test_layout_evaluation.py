"""A script may call a model that FSDP has sharded between steps."""

from datetime import timedelta

import pytest
import torch
from rank_processes import on_ranks
from sharding_models import WIDTH, stack
from torch.testing import assert_close

from steplab import Trainer, Unsupported
from steplab.train.parallel.sharding import evaluation

FSDP = {"device": "cpu", "batch": 2, "dp": 2, "shard": "fsdp"}


def _evaluating(habit, keys):
    sharded, whole = (Trainer(stack(habit), **FSDP | each) for each in (keys, {"shard": "none"}))
    x = torch.randn(2, WIDTH)
    for without_gradients in (torch.inference_mode, torch.no_grad, torch.no_grad):
        with without_gradients():
            assert_close(sharded.model(x), whole.model(x))
        assert_close(sharded.step(x), whole.step(x))
    assert_close(dict(sharded.whole_parameters()), dict(whole.whole_parameters()))
    with pytest.raises(Unsupported, match="no_grad"):
        sharded.model(x)
    for part in (sharded.model.stem, sharded.model.layers[0]):
        with pytest.raises(Unsupported, match="only a shard of its weights"), torch.no_grad():
            part(x)


def _on_both_paths():
    _evaluating(None, {"recompute": True})
    _evaluating(None, {"shard": "zero2"})
    _evaluating("skips by python", {})


def test_the_model_gives_what_an_unsharded_one_does():
    on_ranks(2, _on_both_paths)


def _alone():
    trainer = Trainer(stack(), **FSDP)
    evaluation.PATIENCE = timedelta(seconds=0.2)
    if trainer.rank == 0:
        with torch.no_grad():
            trainer.model(torch.ones(2, WIDTH))


def test_a_rank_that_calls_it_alone_raises():
    with pytest.raises(Unsupported, match="the others did not call it"):
        on_ranks(2, _alone)

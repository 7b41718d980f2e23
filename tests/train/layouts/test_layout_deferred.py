"""Models are built without any rank holding the whole, with the values of one process."""

import ctypes
import dataclasses
import json
import random
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from layout_models import CONFIGS
from rank_processes import on_ranks
from torch import nn

import steplab
from steplab.core.errors import Unsupported
from steplab.train.deferred import recorder
from steplab.train.deferred.weights import DeferredWeights
from steplab.train.model import build_model, place_model
from steplab.train.parallel.mesh import Mesh
from steplab.train.parameters import is_placeholder
from steplab.train.rank_tensors import RankTensors
from steplab.train.rng import get_rng_state
from steplab.zoo import catalogue
from steplab.zoo.load import load

WIDTH = 128


def stack(init, width=WIDTH, depth=6):
    def model():
        blocks = (nn.Sequential(nn.Linear(width, width), nn.Tanh()) for _ in range(depth))
        return nn.Sequential(*blocks)

    return steplab.Workload(
        model, lambda n: torch.randn(n, width), lambda net, x: net(x).square().mean(), init=init
    )


def weights_of(model):
    return [block[0].weight for block in model]


def each(initialize, model):
    for weight in weights_of(model):
        initialize(weight)


def through_views(model):
    for weight in weights_of(model):
        weight.data.normal_()
        weight[3].zero_()
        weight.T[::2].mul_(random.random())
        torch.rand(WIDTH, out=weight[5])


def from_each_other(model):
    first, *others = weights_of(model)
    each(nn.init.normal_, model)
    for weight in others:
        weight.add_(first @ first, alpha=np.random.rand())
        first.mul_(0.5 if weight.mean() > 0 else 2)


def with_own_generator(model):
    generator = torch.Generator().manual_seed(3)
    for weight in weights_of(model):
        weight.data = torch.randn(WIDTH, WIDTH, generator=generator, dtype=torch.float64).float()


def tied(model):
    each(nn.init.normal_, model)
    model[4][0].weight = model[0][0].weight


def from_numpy(model):
    reused = np.empty((WIDTH, WIDTH), dtype=np.float32)
    for weight in weights_of(model):
        reused[:] = np.random.randn(WIDTH, WIDTH)
        weight.copy_(torch.from_numpy(reused))


def through_numpy(model):
    each(nn.init.normal_, model)
    for weight in weights_of(model):
        weight.detach().numpy()[0] *= 2


def in_a_thread(model):
    each(nn.init.normal_, model)
    thread = threading.Thread(target=each, args=(lambda weight: weight.data.mul_(2), model))
    thread.start()
    thread.join()


def with_views_kept(model):
    each(nn.init.normal_, model)
    model.rows = [weight.data[0] for weight in weights_of(model)]


def deferred_and_filled(workload):
    """The model, the number of placeholders that it had, and the notes."""
    deferred = DeferredWeights(keeps_4d=False)
    model = deferred.build(partial(build_model, workload, 7))
    placeholders = sum(map(is_placeholder, model.parameters()))
    tensors = RankTensors(model, Mesh(steplab.Setup()))
    tensors.move_unsharded(torch.device("cpu"))
    deferred.fill(tensors)
    return model, placeholders, deferred.notes


def assert_as_in_one_process(workload):
    expected, rng = build_model(workload, 7), get_rng_state()
    model, placeholders, notes = deferred_and_filled(workload)
    assert torch.equal(get_rng_state(), rng)
    assert_same(model.state_dict(), expected.state_dict())
    assert_same(dict(model.named_buffers()), dict(expected.named_buffers()))
    return placeholders, notes


def assert_same(state, expected):
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "init",
    [
        partial(each, nn.init.kaiming_uniform_),
        partial(each, nn.init.trunc_normal_),
        partial(each, partial(nn.init.trunc_normal_, a=1, b=2)),
        partial(each, nn.init.orthogonal_),
        partial(each, nn.init.eye_),
        partial(each, partial(nn.init.sparse_, sparsity=0.1)),
        through_views,
        from_each_other,
        with_own_generator,
        tied,
    ],
)
def test_an_init_gives_the_values_of_one_process(init):
    assert assert_as_in_one_process(stack(init)) == (5 if init is tied else 6, [])


@pytest.mark.parametrize("init", [from_numpy, through_numpy, in_a_thread, with_views_kept])
def test_what_cannot_be_replayed_is_held_whole_with_a_note(init):
    _, (note,) = assert_as_in_one_process(stack(init))
    assert "held 99% of the weights unsharded" in note


def test_a_write_that_no_operator_made_is_refused():
    def behind_its_back(weight):
        weight.normal_()
        with torch._C.DisableTorchFunction():
            ctypes.memset(weight.data_ptr(), 0, 16)

    with pytest.raises(Unsupported, match="came out differently"):
        deferred_and_filled(stack(partial(each, behind_its_back)))


def test_a_cast_leaves_placeholders_without_memory():
    workload = dataclasses.replace(stack(lambda _: None), model=lambda: nn.Conv2d(64, 64, 3))
    model = DeferredWeights(keeps_4d=False).build(partial(build_model, workload, 0))
    place_model(model, torch.device("cpu"), torch.bfloat16, channels_last=True)
    assert (model.weight.shape, model.weight.dtype) == ((64, 64, 3, 3), torch.bfloat16)
    assert model.weight.untyped_storage().nbytes() == 2


def config_in(folder, model_type, **settings):
    tokens = dict.fromkeys(("bos_token_id", "eos_token_id"), 1) | {"vocab_size": 64}
    config = {"model_type": model_type} | tokens | CONFIGS[model_type] | settings
    (folder / "config.json").write_text(json.dumps(config))
    return f"hf:{folder}"


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("model_type", ["gpt2", "mixtral"])
def test_pretrained_weights_are_read_one_at_a_time(tmp_path, monkeypatch, model_type, stored):
    name = config_in(tmp_path, model_type)
    load(name, {"seq_len": 8}).model().to(stored).save_pretrained(tmp_path)
    monkeypatch.setattr(recorder, "SMALLEST_BYTES", 1024)
    workload = load(name, {"seq_len": 8, "pretrained": True, "lora": 2})
    placeholders, notes = assert_as_in_one_process(workload)
    assert placeholders >= 10
    assert notes == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [name for name, entry in catalogue.entries().items() if "huggingface" in entry.builder],
)
def test_the_zoo_gives_the_values_of_one_process(monkeypatch, name):
    monkeypatch.setattr(recorder, "SMALLEST_BYTES", 256)
    placeholders, _ = assert_as_in_one_process(load(name, {}, "tiny"))
    assert placeholders


def resident(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key))


def peak_share_while_building(name, arg, keys):
    """The growth of this rank's peak memory, as a share of the whole model in fp32."""
    ctypes.CDLL(None).mallopt(-3, 2**16)  # M_MMAP_THRESHOLD: freed tensors go back to the system
    # A smaller model first, so that the code is loaded.
    steplab.Trainer(name, arg=arg | {"layers": 4}, device="cpu", batch=1, **keys | {"cuts": None})
    workload = load(name, arg)
    Path("/proc/self/clear_refs").write_text("5")
    before = resident("VmRSS")
    trainer = steplab.Trainer(workload, device="cpu", batch=1, **keys)
    share = (resident("VmHWM") - before) / (4 * trainer.parameter_count)
    state = trainer.state_dict()
    if trainer.rank == 0:
        assert_same(state, build_model(workload, trainer.setup.seed).state_dict())
    return share


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self/clear_refs").exists(), reason="needs Linux")
@pytest.mark.parametrize(
    ("keys", "most"),
    [
        ({"dp": 4, "shard": "fsdp"}, 0.45),
        # The planner times each stage with its gradients, and may choose uneven cuts by chance.
        ({"pp": 4, "accum": 4, "cuts": "/".join(f"model.layers.{n}" for n in (3, 6, 9))}, 0.7),
    ],
)
def test_no_rank_holds_the_whole_model(tmp_path, keys, most):
    # Every matrix is too large for a trial pass to copy, as in a real model.
    sizes = {"hidden_size": 512, "head_dim": 128, "intermediate_size": 512, "vocab_size": 512}
    name = config_in(tmp_path, "llama", num_hidden_layers=12, **sizes)
    shares = on_ranks(4, peak_share_while_building, name, {"seq_len": 4}, keys)
    assert max(shares) < most


def unseeded(model):
    generator = torch.Generator().manual_seed(torch.distributed.get_rank())
    each(partial(nn.init.normal_, generator=generator), model)


def state_of_first_rank():
    workload = stack(unseeded)
    trainer = steplab.Trainer(workload, device="cpu", dp=2, shard="fsdp", precision="bf16")
    state = trainer.state_dict()
    if trainer.rank == 0:
        assert_same(state, build_model(workload, 0).bfloat16().state_dict())
    assert trainer.step(workload.batch(8)).isfinite()


def test_the_first_rank_decides_weights_that_ignore_the_seed():
    on_ranks(2, state_of_first_rank)

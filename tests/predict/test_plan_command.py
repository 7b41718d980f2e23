"""`plan`, and `predict --validate`."""

import json
import math
import shlex

import pytest

import steplab

MODEL = """
import os, torch, steplab
from torch import nn

def workload(width=4096, depth=8):
    block = lambda: nn.Sequential(nn.Linear(width, width), nn.GELU())
    model = lambda: nn.Sequential(*(block() for _ in range(depth)))
    def loss(model, batch):
        return model(batch).square().mean()
    return steplab.Workload(model, lambda n: torch.randn(n, 64, width), loss)

def faulty():
    '''Its gradient is wrong on rank 1, for micro-batches of one sample.'''
    def loss(model, batch):
        out = model(batch)
        if torch.distributed.is_initialized() and len(batch) == 1 and batch.dtype != torch.float64:
            out = out + (out - out.detach()) * int(os.environ["RANK"])
        return out.square().mean()
    return steplab.Workload(lambda: nn.Linear(8, 8), lambda n: torch.randn(n, 8), loss)
"""
ON_FOUR = ["net.py:workload", "--devices", 4, "--global-batch", 48]


@pytest.fixture(scope="module")
def planned(module_cli):
    """Four small GPUs, on which a whole replica of the model does not fit."""
    module_cli.write("net.py", MODEL)
    module_cli.write("small.toml", 'like = "a100-sxm-40"\nmemory_gib = 3\n')
    return module_cli.json("plan", *ON_FOUR, "--hardware", "small.toml", "--precision", "tf32")


def test_every_candidate_has_the_global_batch_and_the_devices(planned):
    setups = [each["setup"] for each in planned["results"] + planned["dropped"]]
    assert {s["batch"] * s["accum"] * s["dp"] for s in setups} == {48}
    assert {(s["dp"] * s["pp"], s["global_batch"], s["precision"]) for s in setups} == {
        (4, 48, "tf32")
    }
    assert {s["shard"] for s in setups} == {"none", "fsdp"}
    assert len({s["schedule"] for s in setups}) > 2


def test_what_fits_is_ranked_and_the_rest_dropped(planned):
    ranked, dropped = planned["results"], planned["dropped"]
    assert [each["step_ms"] for each in ranked] == sorted(each["step_ms"] for each in ranked)
    assert [each["place"] for each in ranked] == list(range(1, len(ranked) + 1))
    assert all(each["peak_memory_mb"] <= each["memory_limit_mb"] for each in ranked)
    assert all(each["step_range_ms"][0] <= each["step_ms"] for each in ranked)
    whole = [
        each for each in dropped if (each["setup"]["dp"], each["setup"]["shard"]) == (4, "none")
    ]
    assert {each["status"] for each in whole} == {"oom"}
    assert (planned["best"], planned["nearest"]) == (ranked[0], None)


def test_the_command_is_the_setup_that_was_predicted(planned, module_cli):
    pipeline = next(each for each in planned["results"] if each["plan"])
    words = shlex.split(pipeline["command"])
    assert words[:3] == ["steplab", "bench", "net.py:workload"]
    (again,) = module_cli.results("predict", *words[2:], "--hardware", "small.toml")
    assert again["setup"] == pipeline["setup"]
    assert again["step_ms"] == pytest.approx(pipeline["step_ms"])


def test_runs_shows_the_plan(planned, module_cli):
    shown = module_cli("runs", planned["run"]).stdout
    assert planned["command"] in shown.splitlines()
    assert "would not fit" in shown


def test_nothing_fits_even_with_recompute(planned, module_cli):
    flags = ["--hardware", "t4", "--memory-limit", "100MB", "--batch", 1, "--pp", "1,2"]
    shown = " ".join(module_cli("plan", *ON_FOUR, *flags, status=1).stdout.split())
    assert "Nothing fits. The nearest is batch 1, accum 12, dp 4, shard fsdp" in shown
    assert "steplab bench" not in shown
    setups = [each["setup"] for each in module_cli.results("runs", "latest")]
    assert {setup["recompute"] for setup in setups} == {False, True}
    assert {setup["batch"] for setup in setups} == {1}


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("resnet18 --global-batch 8", "needs --devices"),
        ("resnet18 --devices 2", "needs a global batch"),
        ("resnet18 --devices 0 --global-batch 8", "--devices: expected a whole number"),
        ("resnet18 resnet50 --devices 2 --global-batch 8", "takes one workload"),
        ("resnet18 --devices 2 --global-batch 8 --batch 3", "no setup with batch 3"),
        ("resnet18 --devices 4 --global-batch 8 --dp 3", "no setup with dp 3"),
        ("resnet18 --devices 4 --global-batch 1e15", "the limits are"),
    ],
)
def test_bad_input(cli, flags, cause):
    assert cause in cli.refusal("plan", *flags.split())


@pytest.mark.slow
def test_tables_are_placed_by_every_sharder():
    keys = {"size": "tiny", "hardware": "l4", "store": None, "batch": 64}
    ranking = steplab.plan("DLRM_open_source", devices=2, global_batch=128, **keys)
    replicated = [each.setup for each in ranking.results if each.setup.dp == 2]
    assert len({setup.sharder for setup in replicated}) == 5
    assert {setup.shard for setup in replicated} == {"none"}
    assert ranking.best is ranking.results[0]
    with pytest.raises(steplab.InputError, match="hardware l4 is not this machine"):
        steplab.plan("DLRM_open_source", devices=2, global_batch=128, confirm=1, **keys)


@pytest.fixture
def local(cli):
    cli.write("net.py", MODEL)
    return cli


@pytest.mark.slow
def test_a_setup_that_fails_its_check_is_not_recommended(local):
    flags = "net.py:faulty --devices 2 --global-batch 8 --dp 2 --shard none --steps 4 --confirm 3"
    found = local.json("plan", *flags.split(), "--batch", "1,2,4", "--oversubscribe", status=1)
    assert [(each["setup"]["batch"], each["status"]) for each in found["dropped"]] == [(1, "wrong")]
    first, second = found["results"]
    assert first["confirmed"] and second["confirmed"] and first["recommended"]
    assert (first["speedup"] or 1) >= (second["speedup"] or 1)
    assert (first["speedup"] is None) != (second["speedup"] is None)
    assert "Dropped batch 1" in local("runs", "latest").stdout


@pytest.mark.slow
def test_validation_compares_with_a_measurement(local):
    flags = "net.py:workload --arg width=128 --batch 4,8 --dp 1,4096 --steps 6 --validate"
    found = local.json("predict", *flags.split(), "--threads", 1)
    measured = [each for each in found["results"] if each["setup"]["dp"] == 1]
    for result in measured:
        seen = result["validation"]
        for figure, key in (
            ("step", "step_ms"),
            ("active", "active_ms"),
            ("memory", "peak_memory_mb"),
        ):
            assert seen[f"{figure}_error"] == pytest.approx(result[key] / seen[key] - 1, abs=1e-5)
    sizes = [max(0.001, abs(each["validation"]["step_error"])) for each in measured]
    overall = found["errors"]["all"]["step"]
    assert overall["cases"] == 2
    assert overall["geometric_mean"] == pytest.approx(math.sqrt(math.prod(sizes)))
    shown = local("runs", "latest").stdout
    assert "geometric-mean error" in shown
    assert "not measured (skipped): needs 4096 cores" in shown


def test_other_hardware_is_not_compared_with_this_machine(local):
    flags = "net.py:workload --arg width=8 --hardware mi210 --validate --json"
    found = json.loads(local("predict", *flags.split()).stdout)
    seen = found["results"][0]["validation"]
    assert (seen["reason"], seen["step_error"]) == ("hardware mi210 is not this machine", None)
    assert "errors" not in found

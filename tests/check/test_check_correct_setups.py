"""Correct setups pass, and a check that could not have caught an error is inconclusive."""

import subprocess
import sys

import pytest

SWEEP = """
threads = 1

[[matrix]]
workload = ["@nets.py:convnet", "@nets.py:awkward"]
dp = 2
accum = 2
clip_norm = 0.5

[[matrix]]
workload = "@nets.py:mlp"
arg.dropout = 0.2
precision = ["amp-bf16", "amp-fp16", "bf16", "fp16"]
accum = 2

[[matrix]]
workload = "@nets.py:convnet"
mode = ["infer", "forward-backward"]
recompute = true
channels_last = true

[[matrix]]
workload = "@nets.py:awkward"
mode = "forward-backward"

[[matrix]]
workload = "@nets.py:mlp"
optimizer = ["sgd", "adamw-fused", "lamb"]

[[matrix]]
workload = "@nets.py:renormed"
"""


def test_correct_setups_pass(cli):
    results = cli.results("check", "--sweep", cli.write("s.toml", SWEEP))
    assert [result["status"] for result in results] == ["ok"] * 13
    for result in results:
        in_fp32 = result["setup"]["precision"] == "fp32"
        assert result["error"] < result["resolution"] < (0.005 if in_fp32 else 0.5)
        # The noise would be larger if the reference kept `.float()` casts or drew other numbers.
        assert 0 < result["noise"] < (1e-5 if in_fp32 else 0.05)
        assert result["deterministic"]
    assert results[1]["dropout"] == results[2]["dropout"] == "matched"


def test_a_check_that_could_miss_a_large_error_is_inconclusive(cli):
    sweep = """
    [[matrix]]
    workload = "@nets.py:unseeded"
    arg.spread = [3, 1e-4]
    [[matrix]]
    workload = "@nets.py:unseeded"
    arg.spread = 1e-4
    compile = "@faults.py:doubled"
    [[matrix]]
    workload = ["@nets.py:flat", "@nets.py:shortcut_in_fp32"]
    """
    results = cli.results("check", "--sweep", cli.write("s.toml", sweep), status=1)
    wild, mild, wrong, flat, shortcut = results
    assert shortcut["status"] == "wrong" and "depends on the dtype" in shortcut["reason"]
    assert wild["status"] == "inconclusive" and "not deterministic" in wild["reason"]
    assert (mild["status"], mild["deterministic"]) == ("ok", False)
    assert wrong["status"] == "wrong"
    assert flat["status"] == "inconclusive" and "zero" in flat["reason"]


def test_compile_statistics(cli):
    flags = "--compile", "aot_eager", "--second-shape", "--reference", "fp32"
    whole, broken = cli.results("check", "@nets.py:mlp", "@nets.py:branching", *flags)
    assert whole["reference"] == "fp32" and "the reference is fp32" in whole["notes"]
    assert whole["peak_memory_mb"] > 100
    one, several = whole["compilation"], broken["compilation"]
    assert (one["graphs"], one["graph_breaks"], one["captured"], one["recompiles"]) == (1, 0, 1, 1)
    assert one["compile_s"] > 0 and one["cache"] == "cold"
    assert several["graphs"] >= 2 and several["graph_breaks"] == 1
    assert any("item" in reason or "branch" in reason for reason in several["break_reasons"])
    assert 0.5 < several["captured"] < 1


USERS_TESTS = """
import torch, steplab

def workload(scale):
    loss = lambda model, x: scale * model(x).square().mean()
    return steplab.Workload(lambda: torch.nn.Linear(8, 8), lambda n: torch.randn(n, 8), loss)

def test_right():
    assert steplab.check(workload(1), accum=2)

def test_inconclusive():
    results = steplab.check([workload(1), workload(0)])
    assert not results
    results.require()
"""


@pytest.mark.slow
def test_inside_a_user_s_pytest_suite(tmp_path):
    (tmp_path / "test_mine.py").write_text(USERS_TESTS)
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
    text = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    assert "1 failed, 1 passed" in text
    assert "inconclusive" in text and "gradients are zero" in text
    assert not (tmp_path / "steplab-results").exists()


@pytest.mark.slow
def test_inductor(cli):
    flags = "--size", "tiny", "--compile", "inductor"
    (result,) = cli.results("check", "hf_Bert", *flags)
    assert result["resolution"] < 0.005
    (again,) = cli.results("check", "hf_Bert", *flags)
    assert again["compilation"]["cache"] == "cached"

"""The CUDA paths that need NCCL, or a second device."""

import os

import pytest
from devices import ON, REHEARSAL, cuda_only, needs_gpu, needs_two

pytestmark = [*needs_gpu, needs_two]


SHARDS = [f"--dp 2 --shard {shard}" for shard in ("none", "zero1", "zero2", "fsdp")]


@pytest.mark.parametrize("split", [*SHARDS, "--tp 2", "--cp 2", "--pp 2 --accum 2"])
def test_a_split_step_is_right(cli, split):
    (result,) = cli.results("check", "hf_GPT2", "--size", "tiny", *ON, *split.split())
    assert result["resolution"] < 0.01


def test_a_profile_has_the_collectives(cli):
    (result,) = cli.results("profile", "resnet18", "--size", "tiny", *ON, "--dp", 2)
    ranks = cli.json("trace", f"steplab-results/{result['trace_folder']}")["ranks"]
    assert [rank["cpu_only"] for rank in ranks] == [REHEARSAL] * 2
    assert all(rank["whole"]["comm_us"] > 0 for rank in ranks)


def test_cases_run_side_by_side(cli):
    flags = ("--arg", "mb=100,900", "--parallel", 2, "--steps", 20)
    small, large = cli.results("bench", "@device_work.py:spike", *ON, *flags)
    assert large["peak_memory_mb"] - small["peak_memory_mb"] == pytest.approx(800, rel=0.03)
    assert all("ran beside other cases" in " ".join(each["notes"]) for each in (small, large))


@cuda_only
def test_a_hidden_gpu_is_not_used(cli):
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    flags = ("--dp", "1,2", "--steps", 2)
    results = cli.results(
        "bench", "@toys.py:plain", *ON, *flags, env={"CUDA_VISIBLE_DEVICES": first}
    )
    assert [each["status"] for each in results] == ["ok", "skipped"]

"""Ranks that share one GPU, and so talk through gloo."""

import os

import pytest
from devices import ON, needs_gpu

pytestmark = needs_gpu

SPLITS = [
    "--dp 2",
    "--dp 2 --shard fsdp",
    "--dp 2 --shard zero1",
    "--tp 2",
    "--cp 2",
    "--pp 2 --accum 2 --schedule 1f1b",
    "--pp 2 --accum 4 --schedule zero-bubble",
]


@pytest.mark.parametrize("split", SPLITS)
def test_a_split_step_is_right(cli, split):
    env = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    (result,) = cli.results("check", "hf_GPT2", "--size", "tiny", *ON, *split.split(), env=env)
    assert result["resolution"] < 0.01

"""`check` catches each planted fault of a layout, and says where it starts."""

import re
from pathlib import Path

import pytest

FAULTS = Path(__file__).with_name("layout_faults.py")
PIPELINE = {"pp": 2, "accum": 2, "schedule": "1f1b"}
EP = {"dp": 2, "ep": 2}
CASES = [
    ("cp_factor", "plain", {"cp": 2}, r"last"),
    ("ep_factor", "mixtral", EP | {"shard": "fsdp"}, r"model\.layers\.1\.mlp\.experts"),
    ("norm_not_reduced", "qwen3", {"tp": 2, "sequence_parallel": False}, r".*\.1\..*[qk]_norm"),
    ("router_not_reduced", "mixtral", EP, r"model\.layers\.1\.mlp\.gate"),
    ("partial_as_replicated", "plain", {"tp": 2, "sequence_parallel": False}, r"last"),
    ("replicas_counted_twice", "plain", {"tp": 2}, r"the gradient norm.*"),
    ("norm_of_own_rank", "mixtral", EP, r"the gradient norm.*"),
    ("norm_of_own_rank", "plain", PIPELINE, r"the gradient norm.*"),
    ("rescaled_at_each_pass", "plain", PIPELINE | {"cuts": "stack.1"}, r"stack\.0\.e"),
    ("tied_apart", "plain", PIPELINE, r"tokens"),
    ("tied_doubled", "plain", PIPELINE, r"tokens"),
    ("fused_loaded_wrongly", "gpt2", {"tp": 2}, r"transformer\.h\.0\.attn\.c_attn"),
    ("fused_split_wrongly", "plain", {"tp": 2}, r"stack\.0\.b(\.second)?"),
]
QUICK = ("norm_not_reduced",)


def check(cli, model, keys, *flags, **options):
    flags += tuple(f"--{key.replace('_', '-')}={value}" for key, value in keys.items())
    workload = [f"{FAULTS}:workload", "--arg", f"model={model}", "--clip-norm", 0.25]
    return cli.results("check", *workload, *flags, "--oversubscribe", **options)


@pytest.mark.parametrize(
    ("fault", "model", "keys", "origin"),
    [
        pytest.param(
            *case, id=f"{case[0]}-{case[1]}", marks=[pytest.mark.slow] * (case[0] not in QUICK)
        )
        for case in CASES
    ],
)
def test_a_planted_fault_is_caught_and_located(cli, fault, model, keys, origin):
    healthy, faulty = check(cli, model, keys, "--arg", f"fault=0,{fault}", status=1)
    assert (healthy["status"], healthy["findings"]) == ("ok", []), healthy["reason"]
    assert faulty["status"] == "wrong", faulty["reason"]
    assert re.fullmatch(origin, faulty["origin"]), faulty["reason"]

"""Planted faults under steplab's rule and PyTorch's. `full` adds those on full-size ResNet-50."""

import sys

from common import HERE, steplab

FAULTS = HERE.parent / "tests" / "workloads" / "faults.py"
TINY = ["hf_Bert", "hf_GPT2", "resnet18", "mobilenet_v2", "alexnet"]
WITH_BUFFERS = ["resnet18", "mobilenet_v2"]
GRADIENTS = ["scaled", "zeroed", "negated", "partly_dropped", "not_a_number", "all_scaled"]


def backends(models: list[str], faults: list[str], size: str = "tiny") -> list[object]:
    return [*models, "--size", size, "--compile", ",".join(f"{FAULTS}:{f}" for f in faults)]


def table(groups: list[list[object]]) -> None:
    rows: dict[str, dict[str, list[str]]] = {}
    for flags in groups:
        for rule in ("steplab", "pytorch"):
            for result in steplab("check", *flags, "--rule", rule):
                fault = result["arg"].get("fault") or result["setup"]["compile"].rpartition(":")[2]
                rows.setdefault(fault, {}).setdefault(rule, []).append(result["status"])
    for fault, rules in rows.items():
        counts = [f"{rule} {s.count('wrong')}/{len(s)} wrong {s}" for rule, s in rules.items()]
        print(fault, *counts, sep="\n  ", flush=True)


if "full" in sys.argv:
    table([backends(["resnet50"], ["zeroed", "doubled", "one_rounding"], "full")])
else:
    broken = [f"{FAULTS}:broken", "--arg", "fault=not_averaged", "--arg", f"model={','.join(TINY)}"]
    table(
        [
            backends(TINY, GRADIENTS),
            backends(WITH_BUFFERS, ["stale_buffers"]),
            [*broken, "--size", "tiny", "--accum", 2],
        ]
    )

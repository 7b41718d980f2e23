"""Counts how many planted faults `check` catches, under its own rule and under PyTorch's.

With the argument `full` they are planted in full-size ResNet-50. With `bf16`, an error of 15% is
planted under amp-bf16.
"""

import os
import sys
from collections import Counter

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


def in_bf16() -> None:
    """Plants the error in each of eight weight matrices in turn, once through a compile backend and
    once through the model's own code."""
    models, places = ["hf_GPT2", "hf_Bert", "llama"], [n / 8 for n in range(8)]
    own = [f"{FAULTS.with_name('shared_faults.py')}:biased", "--arg", f"model={','.join(models)}"]
    own += [
        "--size",
        "tiny",
        "--arg",
        "err=0.15,-0.15",
        "--arg",
        f"at={','.join(map(str, places))}",
    ]
    found = {"the model's code": steplab("check", *own, "--precision", "amp-bf16"), "a backend": []}
    for place in places:
        os.environ["FAULT_AT"] = str(place)
        flags = backends(models, ["off_by_15_percent"])
        found["a backend"] += steplab("check", *flags, "--precision", "amp-bf16")
    for source, results in found.items():
        print(source, dict(Counter(result["status"] for result in results)))
        for result in (each for each in results if each["status"] != "wrong"):
            print(f"  {result['workload']} {result['arg']}: resolution {result['resolution']}")


if "bf16" in sys.argv:
    in_bf16()
elif "full" in sys.argv:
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

"""Pipelines through the command line: simulated against measured time, and memory."""

import sys

from common import show, steplab

TIMED = [
    "resnet18 --batch 2 --arg image_size=128",
    "mobilenet_v2 --batch 2 --arg image_size=128",
    "hf_DistilBert --batch 1 --arg seq_len=64",
    "hf_GPT2 --batch 1 --arg seq_len=64",
    "timm_vision_transformer --batch 1",
]


def simulated() -> None:
    for flags in TIMED:
        (result,) = steplab("bench", *flags.split(), "--pp", 2, "--accum", 6, "--steps", 6)
        plan, measured = result["plan"], result["step_ms"]
        error = plan["step_ms"] / measured - 1
        figure = f"{plan['step_ms']:.0f} / {measured:.0f} ms ({error:+.1%}), {plan['schedule']}"
        show(f"{flags}, simulated / measured", figure, abs(error) <= 0.1)


def memory() -> None:
    (idle,) = steplab("bench", "workloads.py:trivial", "--steps", 2)
    flags = "hf_Bert_large --batch 1 --arg seq_len=64 --accum 2 --pp 1,2 --steps 2 --warmup 1"
    one, two = (
        r["peak_memory_mb"] - idle["peak_memory_mb"] for r in steplab("bench", *flags.split())
    )
    figure = f"{two:.0f} / {one:.0f} MB = {two / one:.2f}, idle {idle['peak_memory_mb']:.0f} MB"
    show("hf_Bert_large above an idle worker, pp 2 / pp 1", figure, two / one <= 0.65)


if __name__ == "__main__":
    for part in sys.argv[1:] or ["simulated", "memory"]:
        globals()[part]()

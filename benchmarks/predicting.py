"""What a large prediction costs: Llama 2 7B on 512 GPUs, sharded and pipelined."""

import json
import tempfile
import time
from contextlib import suppress

import psutil
from common import STEPLAB, show

MODEL = "llama_v2_7b_16h --arg layers=32 --arg seq_len=2048 --optimizer adamw --precision amp-bf16"
SPLITS = ["--dp 512 --shard fsdp --accum 4 --recompute", "--dp 64 --pp 8 --accum 32"]


def resident(process: psutil.Process) -> int:
    """Of all processes together, with the pages that they share counted for each."""
    total = 0
    with suppress(psutil.Error):
        for each in (process, *process.children(recursive=True)):
            total += each.memory_info().rss
    return total


for split in SPLITS:
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryFile() as output:
        words = f"predict {MODEL} {split} --hardware h100-sxm --json --store".split()
        start, peak = time.perf_counter(), 0
        process = psutil.Popen([STEPLAB, *words, store], stdout=output)
        while process.poll() is None:
            peak = max(peak, resident(process))
            time.sleep(0.1)
        seconds = time.perf_counter() - start
        output.seek(0)
        (result,) = json.load(output)["results"]
    figure = (
        f"{result['parameters'] / 1e9:.1f} G parameters in {seconds:.1f} s, {peak / 1e9:.2f} GB"
    )
    show(split, figure, result["status"] == "ok" and seconds < 60 and peak < 4e9)

"""Prints the section of docs/validation.md on the machine that it runs on, which must be idle.

With --write it puts it there, and its error ranges into src/steplab/sim/hardware/data/errors.json. With
--keep FOLDER, each stage's output stays in that folder, and a stage that is there is not run again.
"""

import argparse
import json
import math
import os
import re
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

import msgspec
import single_gpu
from single_gpu import PAGE, signed, table

from steplab.predict.kernels import errors

START, END = "<!-- this_machine.py -->", "<!-- end of this_machine.py -->"
HERE = Path(__file__).resolve().parent
SWEEP = ["--sweep", str(HERE / "this_machine.toml")]
RUNS = 2


def stage(folder, name, *args):
    file = folder / f"{name}.json"
    if not file.exists():
        command = [sys.executable, "-m", "steplab", *args, "--json"]
        env = os.environ | {"STEPLAB_CACHE": str(folder / "cache")}
        done = subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, check=True)
        file.write_bytes(done.stdout)
    return json.loads(file.read_bytes())


def run(folder):
    """Nothing that `bench` finds can reach a prediction: it comes after them."""
    calibrated = stage(folder, "calibrate", "calibrate", "--device", "cpu")
    timed = stage(folder, "timed", "predict", *SWEEP, "--device", "cpu")
    runs = [stage(folder, f"bench{n}", "bench", *SWEEP, "--device", "cpu") for n in range(RUNS)]
    modelled = stage(folder, "modelled", "predict", *SWEEP, "--hardware", calibrated["path"])
    return calibrated["profile"], [each["results"] for each in runs], timed, modelled


def column(results, field):
    return [result[field] for result in results]


def misses(predicted, measured):
    return [p / m - 1 for p, m in zip(predicted, measured, strict=True)]


def summary(label, found, limit):
    sizes = [abs(miss) for miss in found]
    geometric = math.exp(statistics.fmean(math.log(max(size, 1e-3)) for size in sizes))
    over = sum(size > limit for size in sizes)
    means = (f"**{geometric:.1%}**", f"{statistics.fmean(sizes):.1%}")
    return [label, *means, signed(max(found, key=abs)), f"{over} over {limit:.0%}"]


def label(result):
    name = result["workload"].rpartition("/")[2]
    return f"`{name}`" + "".join(f" {key} {value}" for key, value in result["arg"].items())


def section(profile, runs, timed, modelled):
    steps = list(zip(*(column(each, "step_ms") for each in runs), strict=True))
    peaks = list(map(max, *(column(each, "peak_memory_mb") for each in runs)))
    fastest, singly = list(map(min, steps)), [ms for case in steps for ms in case]
    ours, alone = (column(each["results"], "step_ms") for each in (timed, modelled))
    each_run, alone_each_run = (
        misses([ms for ms in predicted for _ in runs], singly) for predicted in (ours, alone)
    )
    single_gpu.keep_range("cpu_timed", each_run, "{} runs on a CPU whose operators were timed")
    single_gpu.keep_range("cpu_modelled", alone_each_run, "{} runs on a CPU, by its profile alone")
    found = [misses(ours, fastest), misses(alone, fastest)]
    memory = misses(column(timed["results"], "peak_memory_mb"), peaks)
    repeats = [a / b - 1 for case in steps for a, b in pairwise(case)]
    totals = [
        summary("Step time, against the fastest run", found[0], 0.25),
        summary("Step time, against each run", each_run, 0.25),
        summary("One run of `bench` against the next", repeats, 0.25),
        summary("From the profile alone, against the fastest run", found[1], 0.25),
        summary("Peak memory, against the largest", memory, 0.1),
    ]
    rows = [
        [
            *(label(result), result["setup"]["batch"], result["setup"]["dp"]),
            ", ".join(f"{ms:.0f}" for ms in steps[index]),
            *(signed(each[index]) for each in found),
            *(f"{peaks[index]:,.0f}", signed(memory[index])),
        ]
        for index, result in enumerate(runs[0])
    ]
    header = ["Model", "Batch", "dp", "Measured ms", "Error", "Profile alone", "Peak MB", "Error"]
    machine, models = profile["machine"], len(set(column(runs[0], "workload")))
    return f"""\
## A calibrated CPU

From `python benchmarks/validation/this_machine.py --write`, on {machine["cores"]} cores of an \
{machine["name"]} with
torch {machine["torch"]}: `calibrate`, `predict`, and then {RUNS} runs of `bench`, for {models} \
models in {len(rows)} cases.
The predictor was developed on other models. The targets are a geometric-mean error of at most 8%,
no step over 25% off, and memory within 10%. "Profile alone" is `--hardware FILE`, with no operator
of the case timed.

A shared machine's pace changes from one second to the next, and `predict` answers for the
undisturbed pace, so each case is scored against its fastest run. The range that `predict` quotes
is from all runs. A geometric mean of errors flatters, so the plain mean is beside it.

{table(["", "Geometric mean", "Mean", "Worst", "Cases"], totals)}

Memory is the whole process's, of which over 400 MB are Python and its libraries.

{table(header, rows)}"""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        text = section(*run(folder))
    print(text)
    if options.write:
        page = PAGE.read_text("utf-8")
        page = re.sub(f"{START}.*{END}", lambda _: f"{START}\n{text}\n{END}", page, flags=re.S)
        PAGE.write_text(page, "utf-8")
        ranges = msgspec.json.decode(errors.FILE.read_bytes()) | single_gpu.RANGES
        encoded = msgspec.json.encode(ranges, order="deterministic")
        errors.FILE.write_bytes(msgspec.json.format(encoded, indent=1) + b"\n")


if __name__ == "__main__":
    main()

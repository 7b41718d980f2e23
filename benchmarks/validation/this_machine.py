"""Prints the section of docs/validation.md on the machine that it runs on, which must be idle.

With --write it puts it there, and its error ranges into src/steplab/hardware/errors.json. With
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
from pathlib import Path

import msgspec
import single_gpu
from single_gpu import PAGE, signed, table

from steplab.simulate.kernels import errors

START, END = "<!-- this_machine.py -->", "<!-- end of this_machine.py -->"
HERE = Path(__file__).resolve().parent
SWEEP = ["--sweep", str(HERE / "this_machine.toml")]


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
    measured = stage(folder, "measured", "bench", *SWEEP, "--device", "cpu")
    modelled = stage(folder, "modelled", "predict", *SWEEP, "--hardware", calibrated["path"])
    return calibrated["profile"], *(each["results"] for each in (measured, timed, modelled))


def misses(predicted, measured, field):
    return [p[field] / m[field] - 1 for p, m in zip(predicted, measured, strict=True)]


def summary(label, found, limit):
    sizes = [abs(miss) for miss in found]
    geometric = math.exp(statistics.fmean(math.log(max(size, 1e-3)) for size in sizes))
    over = sum(size > limit for size in sizes)
    means = (f"**{geometric:.1%}**", f"{statistics.fmean(sizes):.1%}")
    return [label, *means, signed(max(found, key=abs)), f"{over} over {limit:.0%}"]


def label(result):
    name = result["workload"].rpartition("/")[2]
    return f"`{name}`" + "".join(f" {key} {value}" for key, value in result["arg"].items())


def section(profile, measured, timed, modelled):
    times, alone = (misses(each, measured, "step_ms") for each in (timed, modelled))
    memory = misses(timed, measured, "peak_memory_mb")
    single_gpu.keep_range("cpu_timed", times, "{} steps on a CPU whose operators were timed")
    single_gpu.keep_range("cpu_modelled", alone, "{} steps on a CPU, from its profile alone")
    totals = [
        summary("Step time, operators timed", times, 0.25),
        summary("Step time, from the profile alone", alone, 0.25),
        summary("Peak memory", memory, 0.1),
    ]
    rows = [
        [
            *(label(result), result["setup"]["batch"], result["setup"]["dp"]),
            *(f"{result['step_ms']:.0f}", signed(time), signed(modelled_time)),
            *(f"{result['peak_memory_mb']:,.0f}", signed(held)),
        ]
        for result, time, modelled_time, held in zip(measured, times, alone, memory, strict=True)
    ]
    header = [
        "Model",
        "Batch",
        "dp",
        "Measured ms",
        "Timed",
        "Profile alone",
        "Measured MB",
        "Error",
    ]
    machine, models = profile["machine"], len({result["workload"] for result in measured})
    return f"""\
## A calibrated CPU

From `python benchmarks/validation/this_machine.py --write`, on {machine["cores"]} cores of an \
{machine["name"]} with
torch {machine["torch"]}: `calibrate`, then `predict`, then `bench`, for {models} models and \
{len(rows)} cases. The predictor
was developed on other models. The targets, with operators timed, are a geometric mean of at most
8%, no step over 25% off, and memory within 10%. "Profile alone" is `--hardware FILE`. The geometric
mean is of the errors' sizes, each taken as at least 0.1%. It flatters, so the plain mean is
beside it.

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

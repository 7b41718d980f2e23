"""Scores predictions against `bench` on this machine's CPU. Nothing else may run meanwhile.

With --write it also updates docs/validation.md, its CSV file and the error ranges. With --keep
FOLDER, each command's output is saved in that folder, and a saved one is not run again.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from itertools import pairwise
from pathlib import Path

from results import Output, percent, signed, table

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
    """`bench` runs after the calibration and the timed predictions, so it cannot affect them."""
    calibrated = stage(folder, "calibrate", "calibrate", "--device", "cpu")
    timed = stage(folder, "timed", "predict", *SWEEP, "--device", "cpu")
    runs = [stage(folder, f"bench{n}", "bench", *SWEEP, "--device", "cpu") for n in range(RUNS)]
    modelled = stage(folder, "modelled", "predict", *SWEEP, "--hardware", calibrated["path"])
    return calibrated["profile"], [each["results"] for each in runs], timed, modelled


def column(results, field):
    return [result[field] for result in results]


def errors(predicted, measured):
    return [p / m - 1 for p, m in zip(predicted, measured, strict=True)]


def summary(label, found, limit):
    sizes = [abs(error) for error in found]
    geometric = math.exp(statistics.fmean(math.log(max(size, 1e-3)) for size in sizes))
    over = sum(size > limit for size in sizes)
    means = (f"{geometric:.1%}", f"{statistics.fmean(sizes):.1%}")
    return [label, *means, signed(max(found, key=abs)), f"{over} over {limit:.0%}"]


def label(result):
    name = result["workload"].rpartition("/")[2]
    return name + "".join(f" {key} {value}" for key, value in result["arg"].items())


def report(output, profile, runs, timed, modelled):
    steps = list(zip(*(column(each, "step_ms") for each in runs), strict=True))
    peaks = list(map(max, *(column(each, "peak_memory_mb") for each in runs)))
    fastest, singly = list(map(min, steps)), [ms for case in steps for ms in case]
    ours, alone = (column(each["results"], "step_ms") for each in (timed, modelled))
    each_run, alone_each_run = (
        errors([ms for ms in predicted for _ in runs], singly) for predicted in (ours, alone)
    )
    output.error_range("cpu_timed", each_run, "{} runs on a CPU whose operators were timed")
    output.error_range("cpu_modelled", alone_each_run, "{} runs on a CPU, by its profile alone")
    found = [errors(ours, fastest), errors(alone, fastest)]
    memory = errors(column(timed["results"], "peak_memory_mb"), peaks)
    repeats = [a / b - 1 for case in steps for a, b in pairwise(case)]
    totals = [
        summary("Step time, against the fastest run", found[0], 0.25),
        summary("Step time, against each run", each_run, 0.25),
        summary("One run of `bench` against the next (the noise)", repeats, 0.25),
        summary("Step time from the profile alone, against the fastest run", found[1], 0.25),
        summary("Peak memory, against the larger run", memory, 0.1),
    ]
    rows = [
        [
            *(label(result), result["setup"]["batch"], result["setup"]["dp"]),
            *(f"{ms:.0f}" for ms in steps[index]),
            *(percent(each[index]) for each in found),
            *(f"{peaks[index]:.0f}", percent(memory[index])),
        ]
        for index, result in enumerate(runs[0])
    ]
    measured = " ".join(f"run{number}_ms" for number in range(1, RUNS + 1))
    rest = "error_percent profile_alone_error_percent peak_mb memory_error_percent"
    output.cases("cpu", f"model batch dp {measured} {rest}", rows)
    machine, models = profile["machine"], len(set(column(runs[0], "workload")))
    caption = (
        f"{models} models in {len(rows)} cases, on {machine['cores']} cores of an "
        f"{machine['name']} with torch {machine['torch']}:"
    )
    header = ["Error of", "Geometric mean", "Mean", "Worst", "Large errors"]
    output.summary("cpu", f"{caption}\n\n{table(header, totals)}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--keep", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(exist_ok=True)
        report(Output(options.write), *run(folder))


if __name__ == "__main__":
    main()

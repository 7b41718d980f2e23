"""Whether the coordinator's memory and its time for each case stay flat from 100 to 1,000 cases."""

import subprocess
import tempfile
import time
from contextlib import suppress

import psutil
from common import HERE, STEPLAB, show


def run(cases: int) -> tuple[float, float, float]:
    """Wall and CPU milliseconds a case, and peak megabytes, of the coordinator's own process.

    Times count from the first result, so that starting up does not flatter the longer run.
    """
    batches = ",".join(map(str, range(1, cases + 1)))
    command = [STEPLAB, "bench", f"{HERE}/workloads.py:trivial", "--batch", batches, "--steps", "2"]
    marks = []
    with tempfile.TemporaryDirectory() as folder:
        pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        with psutil.Popen(command, cwd=folder, text=True, **pipes) as process:
            for line in process.stderr:
                if "trivial: ok" in line:
                    with suppress(psutil.NoSuchProcess):
                        used = process.cpu_times()
                        peak = process.memory_info().rss
                        marks.append((time.perf_counter(), used.user + used.system, peak))
    assert len(marks) >= cases - 1 and process.returncode == 0
    wall, cpu = (1000 * (marks[-1][i] - marks[0][i]) / (len(marks) - 1) for i in (0, 1))
    return wall, cpu, max(mark[2] for mark in marks) / 1e6


few, many = run(100), run(1000)
for name, small, large in zip(("ms a case", "CPU ms a case", "MB"), few, many, strict=True):
    show(name, f"{small:.1f} at 100 cases, {large:.1f} at 1,000", large < 1.25 * small)

"""Nights flag a slow operator and a wrong gradient, and bisect finds both commits."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "tracking.py"


@pytest.mark.slow
def test_from_a_bad_commit_to_its_name(tmp_path):
    # Other tests run meanwhile, so the slowdown must stand out from much noise.
    command = [sys.executable, SCRIPT, tmp_path / "lab", "--repeats", "600"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    # `compare` is 95% sure of each of nine pairs of real timings, so that line may miss by chance.
    lines = [line for line in done.stdout.splitlines() if "compare fails on unchanged" not in line]
    assert [line.split()[0] for line in lines] == ["met"] * 7, done.stdout + done.stderr

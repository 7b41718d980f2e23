"""Nights flag a slow operator and a wrong gradient, and bisect finds both commits."""

import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "tracking.py"


@pytest.mark.slow
def test_from_a_bad_commit_to_its_name(tmp_path):
    command = [sys.executable, SCRIPT, tmp_path / "lab"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [line.split()[0] for line in done.stdout.splitlines()] == ["met"] * 8

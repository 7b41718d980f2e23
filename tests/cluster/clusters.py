"""The test's own Slurm and disks, and sweeps whose cases can be held in mid-step."""

import os
import subprocess
from contextlib import contextmanager

import pytest
from waiting import wait_until

needs_slurm = pytest.mark.skipif(
    os.environ.get("STEPLAB_TEST_SLURM", "") != os.environ.get("SLURM_CONF"),
    reason="needs the Slurm that `make test-cluster` starts",
)

HELD = """
steps = 1
warmup = 0
threads = 1
{top}
[[matrix]]
workload = "@toys.py:counted"
arg = [{{label = "first"}}, {{label = "held", wait_for = "go"}}, {{label = "last"}}]
"""


def sh(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


def calls(cli):
    """The label and the process of each forward pass so far."""
    path = cli.folder / "calls.txt"
    lines = path.read_text().splitlines() if path.exists() else []
    return [(label, int(pid)) for label, pid in map(str.split, lines)]


def workers_of(cli, label, count=1):
    """Waits until so many processes have been in that case's step."""

    def found():
        pids = list(dict.fromkeys(pid for own, pid in calls(cli) if own == label))
        return len(pids) >= count and pids

    return wait_until(found)


def release(cli):
    (cli.folder / "go").touch()


def statuses(results):
    return [result["status"] for result in results]


@contextmanager
def small_disk(folder, size):
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        yield folder
    finally:
        sh("umount", "--lazy", folder)


def fill(folder):
    ballast = folder / "ballast"
    with pytest.raises(OSError, match="No space"), ballast.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
    return ballast

"""What the launcher's tests share."""

from pathlib import Path

import psutil
import pytest
from waiting import wait_until

from steplab.core.errors import CaseFailed

PLAIN, TORCH = "launch_jobs:Plain", "launch_jobs:Torch"


def failure(worker_group, method, *args):
    with pytest.raises(CaseFailed) as caught:
        worker_group.call(method, *args)
    return caught.value


def value(worker_group, expression):
    return worker_group.call("run", f"result = {expression}")[0]


def spawn_descendants(worker_group):
    """The supervisor, rank 0 and its three descendants."""
    return [psutil.Process(pid) for pid in worker_group.call("spawn_descendants")[0]]


def scratch(worker_group):
    return Path(
        value(worker_group, "os.environ['STEPLAB_RENDEZVOUS']").removeprefix("file://")
    ).parent


def living(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


def eventually(condition):
    wait_until(condition, seconds=20)


def ended(processes):
    """Whether all that ran the job are dead already. Waits for the supervisor, which exits last."""
    survivors = living(processes[1:])
    eventually(lambda: not living(processes[:1]))
    return not survivors

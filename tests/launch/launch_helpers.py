"""What the launcher's tests share."""

from pathlib import Path

import psutil
import pytest
from waiting import wait_until

from steplab.spec.errors import CaseFailed

PLAIN, TORCH = "launch_jobs:Plain", "launch_jobs:Torch"


def failure(team, method, *args):
    with pytest.raises(CaseFailed) as caught:
        team.call(method, *args)
    return caught.value


def value(team, expression):
    return team.call("run", f"result = {expression}")[0]


def breed(team):
    """The keeper, rank 0 and its three descendants."""
    return [psutil.Process(pid) for pid in team.call("breed")[0]]


def scratch(team):
    return Path(value(team, "os.environ['STEPLAB_RENDEZVOUS']").removeprefix("file://")).parent


def living(processes):
    def lives(process):
        try:
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if lives(process)]


def eventually(condition):
    wait_until(condition, seconds=20)


def ended(family):
    """Whether all that ran the job are dead already. Waits for the keeper, which exits last."""
    survivors = living(family[1:])
    eventually(lambda: not living(family[:1]))
    return not survivors

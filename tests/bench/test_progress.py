"""Nobody is left to wonder whether a run is still alive, or where its results are."""

import shlex
from types import SimpleNamespace

from waiting import wait_until

from steplab.cli.progress import Progress


def test_a_silence_is_broken_with_what_is_running(capsys):
    task, heard = SimpleNamespace(key="k", case=SimpleNamespace(workload="slow_net")), []
    with Progress(quiet_s=0.01) as progress:
        progress.started(task)
        wait_until(lambda: heard.append(capsys.readouterr().err) or "slow_net" in heard[-1])
    assert "still running slow_net after 0:00:" in "".join(heard)
    with Progress() as progress:
        capsys.readouterr()
        progress.doing("sent a job")
    assert capsys.readouterr().err == "sent a job\n"


def test_the_hint_for_a_failure_finds_its_store(cli):
    cli.write("broken.py", "def workload():\n    raise KeyError('no such layer')\n")
    told = cli("bench", "broken.py:workload", "--store", "my results", status=1).stdout
    hint = " ".join(told.partition("traceback and log:")[2].split())
    words = shlex.split(hint.replace("--case N", "--case 1"))
    assert "no such layer" in cli(*words[1:]).stdout

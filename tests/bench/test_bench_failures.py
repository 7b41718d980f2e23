"""Whatever a workload does becomes a status, and nothing is left running."""

import signal

import psutil
import pytest
from waiting import gone, wait_until

SWEEP = """
steps = 3
timeout = 5
memory_limit = "1.5GB"

[[matrix]]
workload = "@toys.py:faulty"
arg.fault = ["segfault", "exit", "hang", "hog", "nan", "factory", "none"]

[[matrix]]
workload = "@toys.py:faulty"
arg.fault = "rank"
dp = 2

[[matrix]]
workload = "@toys.py:faulty"
arg.fault = "cores"
dp = 4096
"""


@pytest.fixture(scope="module")
def results(module_cli):
    found = module_cli.results("bench", "--sweep", module_cli.write("s.toml", SWEEP), status=1)
    return {result["arg"]["fault"]: result for result in found}


@pytest.mark.parametrize(
    ("fault", "status", "cause"),
    [
        ("segfault", "error", "SIGSEGV"),
        ("exit", "error", "exit"),
        ("hang", "timeout", "toys.py"),
        ("hog", "oom", "limit"),
        ("nan", "error", "not finite (nan) at step 3"),
        ("factory", "error", "no such layer"),
        ("rank", "error", "rank 1: ValueError: only rank 1 is unhappy"),
        ("cores", "skipped", "4096 cores"),
    ],
)
def test_a_fault_is_a_status_with_its_cause(results, fault, status, cause):
    assert results[fault]["status"] == status
    assert cause in results[fault]["reason"]
    assert results[fault]["step_ms"] is None


def test_the_run_goes_on_and_prints_go_to_the_log(results, module_cli):
    assert results["none"]["status"] == "ok"
    log = module_cli.folder / "steplab-results" / results["none"]["log"]
    assert "printed by the workload" in log.read_text()


def test_a_hang_leaves_its_stack_and_no_process(results, module_cli):
    shown = module_cli("runs", "latest", "--case", 3).stdout
    assert "in strike" in shown and "printed by the workload" in shown
    pids = (module_cli.folder / "pids.txt").read_text().split()
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)


@pytest.mark.parametrize(("sign", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_a_stopped_run_leaves_no_process_and_resumes(cli, sign, status):
    sweep = """
    steps = 1
    warmup = 0
    [[matrix]]
    workload = "@toys.py:counted"
    arg = [{label = "first"}, {label = "held", wait_for = "go"}, {label = "last"}]
    """
    calls = cli.folder / "calls.txt"
    run = cli.start("bench", "--sweep", cli.write("s.toml", sweep))
    wait_until(lambda: calls.exists() and "held" in calls.read_text())
    family = psutil.Process(run.pid).children(recursive=True)
    run.send_signal(sign)
    run.communicate()
    assert run.returncode == status
    wait_until(lambda: all(gone(process) for process in family))

    (stopped,) = cli.json("runs")["runs"]
    assert (stopped["statuses"], stopped["missing"]) == ({"ok": 1}, 2)
    calls.unlink()
    (cli.folder / "go").touch()
    # The cases can be named again, or taken from the store.
    named = ["--sweep", "s.toml"] if sign == signal.SIGINT else []
    resumed = cli.json("bench", *named, "--resume")
    assert resumed["run"] == stopped["run"]
    assert [result["status"] for result in resumed["results"]] == ["ok"] * 3
    assert {line.split()[0] for line in calls.read_text().splitlines()} == {"held", "last"}


def test_nothing_ran_is_not_a_success(cli):
    (result,) = cli.results("bench", "@toys.py:plain", "--threads", 4096, status=1)
    assert result["status"] == "skipped" and "--oversubscribe" in result["reason"]

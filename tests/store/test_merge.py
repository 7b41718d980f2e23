"""Stores from several machines become one."""

import shutil
from datetime import UTC, datetime, timedelta

from steplab.bench.result import BenchResult
from steplab.core.controls import Controls
from steplab.core.environment import Environment, Hardware
from steplab.core.setup import Setup
from steplab.store.store import Store


def on(cpu):
    hardware = Hardware(cpu=cpu, cores=2, cpus=2, memory_mb=8000)
    return Environment(host=cpu, platform="Linux", hardware=hardware, versions={}, flags={})


def timed(ms, batch=8, status="ok", **fields):
    return BenchResult(
        workload="net", setup=Setup(batch=batch), status=status, step_ms=ms, **fields
    )


def test_merged_runs_keep_their_results_files_and_hardware(cli):
    for day, (name, ms) in enumerate([("a", 10.0), ("b", 30.0)]):
        with Store(cli.folder / name, create=True) as store:
            started = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=day)
            result = timed(ms, log=f"runs/{name}/x.log")
            store.add_run([result], on(f"CPU {name}"), started, command="bench", run=name)
        cli.write(f"{name}/runs/{name}/x.log", f"printed on {name}")
    assert "a: added 1 run and 1 result." in cli("merge", "a", "b").stdout
    for name in "ab":
        assert cli.json("runs", name) == cli.json("runs", name, "--store", name)
    shown = cli("runs", "b", "--case", 1).stdout
    assert "CPU b" in shown and "printed on b" in shown
    assert cli.json("merge", "a")["merged"] == {"a": {"runs": 0, "results": 0, "known": 1}}


def test_a_copy_that_was_resumed_elsewhere_fills_only_the_gaps(cli):
    cases = {str(batch): timed(None, batch).case() for batch in (1, 2, 3, 4)}
    with Store(cli.folder / "steplab-results", create=True) as store:
        run = store.begin("bench", Controls(), on("here"), cases)
        store.add(run, "1", timed(1.0, 1), on("here"))
        store.add(run, "2", timed(None, 2, "error", disrupted=True), on("here"))
        store.add(run, "4", timed(None, 4, "timeout"), on("here"))
    shutil.copytree(cli.folder / "steplab-results", cli.folder / "copy")
    with Store(cli.folder / "copy") as store:
        for batch in (1, 2, 3, 4):
            store.add(run, str(batch), timed(10.0 * batch, batch), on("there"))
    cli("merge", "copy")
    assert [result["step_ms"] for result in cli.results("runs", run)] == [1, 20, 30, 40]
    with Store(cli.folder / "steplab-results") as store:
        assert [store.environment(run, at).host for at in range(3)] == ["here", "there", "there"]


def test_a_bad_source_is_refused_before_anything_is_written(cli):
    with Store(cli.folder / "a", create=True):
        pass
    cli.write("junk/steplab.sqlite", "not a database, whatever its name says")
    assert "nowhere is not a store" in cli.refusal("merge", "a", "nowhere")
    assert "not a database" in cli.refusal("merge", "a", "junk")
    assert "the store to merge into" in cli.refusal("merge", "a", "--store", "./a")
    assert not (cli.folder / "steplab-results").exists()

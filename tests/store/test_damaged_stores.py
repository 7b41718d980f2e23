"""What is damaged is named once and never passes, and the rest stays readable."""

import json
import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

import steplab
from steplab.core.environment import Environment, Hardware
from steplab.core.setup import Setup
from steplab.store.store import Store
from steplab.track.nightly.result import NightlyResult

HARDWARE = Hardware(cpu="Chip", cores=2, cpus=2, memory_mb=8000)
HERE = Environment(host="a", platform="Linux", hardware=HARDWARE, versions={}, flags={})
LAST_RESULT = "UPDATE results SET document = {} WHERE run = 12 AND position = 0"


@pytest.fixture
def damage(cli):
    """Twelve nights of two cases, of which the first is slower in the last three."""
    with Store(cli.folder / "steplab-results", create=True) as store:
        for day in range(1, 13):
            times = {"first": 20 if day > 9 else 10, "second": 10}
            results = [
                NightlyResult(workload=name, setup=Setup(batch=8), status="ok", step_ms=ms)
                for name, ms in times.items()
            ]
            store.add_run(results, HERE, datetime(2026, 1, day, tzinfo=UTC), run=f"night{day:02}")

    def execute(statement):
        with closing(sqlite3.connect(store.folder / "steplab.sqlite")) as database, database:
            database.execute(statement)

    return execute


@pytest.mark.parametrize(
    "document",
    [
        "substr(document, 1, 40)",
        "CAST(x'ff00fe' AS TEXT)",
        "7",
        "json_set(document, '$.step_ms', 'fast')",
        "json_set(document, '$.status', 'oj')",
    ],
)
def test_a_damaged_result_is_named_and_the_other_is_shown(cli, damage, document):
    damage(LAST_RESULT.format(document))
    done = cli("runs", "latest", "--json")
    (message,) = done.stderr.splitlines()
    assert "damaged" in message and "result 1 of run night12" in message
    shown = [(each["status"], each["step_ms"]) for each in json.loads(done.stdout)["results"]]
    assert shown == [("error", None), ("ok", 10)]


def test_every_command_that_reads_it_goes_on(cli, damage):
    damage(LAST_RESULT.format("'{'"))
    for status, *command in [
        (0, "report"),
        (0, "export", "--all"),
        (0, "publish", "--dry-run"),
        (1, "changes"),
        (1, "compare"),
        (0, "merge", "steplab-results", "--store", "copy"),
    ]:
        assert cli(*command, status=status).stderr.count("result 1 of run night12") == 1, command
    assert [each["workload"] for each in cli.results("runs", "latest", "--store", "copy")] == [
        "second"
    ]
    with pytest.warns(UserWarning, match="damaged"):
        found = steplab.compare(store=cli.folder / "steplab-results")
    assert (found.cases[0].workload, found.cases[0].verdict) == ("first", "missing")


def test_a_damaged_run_is_refused_and_the_others_are_listed(cli, damage):
    damage("UPDATE runs SET controls = 'x' WHERE number = 12")
    assert "run night12 is damaged" in cli.refusal("runs", "latest")
    assert len(cli.json("runs")["runs"]) == 11


@pytest.mark.parametrize("table", ["nights", "series", "environments"])
def test_a_history_with_a_damaged_part_is_refused(cli, damage, table):
    damage(f"UPDATE {table} SET document = 'x' WHERE rowid = 1")
    assert "is damaged" in cli.refusal("changes")

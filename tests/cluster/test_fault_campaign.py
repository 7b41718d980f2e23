"""Kills at random moments, and a full disk. No finished result may be lost, changed or doubled."""

import random
import re
import sqlite3
import time
from collections import Counter
from contextlib import closing, suppress

import psutil
import pytest
from clusters import HELD, calls, fill, needs_slurm, release, small_disk, statuses, workers_of
from waiting import wait_until, working_in

pytestmark = pytest.mark.cluster
SWEEP = """
steps = 2
warmup = 0
threads = 1
launcher = "{launcher}"
slurm = {{cases_per_job = 10, cpus_per_node = 1, max_jobs = 2, retries = 1}}
[[matrix]]
workload = "@toys.py:counted"
dp = {dp}
arg.label = {labels}
arg.ms = 100
"""
DEPTHS = {"server": 0, "supervisor": 1, "worker": 2}


class Campaign:
    def __init__(self, cli, launcher, cases, seed):
        self.cli, self.random, self.cases = cli, random.Random(seed), cases
        labels = [f"case{number}" for number in range(cases)]
        text = SWEEP.format(launcher=launcher, dp=1, labels=labels[::2])
        text += SWEEP[SWEEP.index("[[") :].format(dp=2, labels=labels[1::2])
        self.command = ("bench", "--sweep", cli.write("s.toml", text), "--resume")
        self.kinds = [*DEPTHS, "coordinator", *["job"] * (launcher == "slurm")]
        self.kills, self.kept, self.announced = Counter(), {}, 0
        self.coordinator = cli.start(*self.command)

    def strike(self):
        """Each kind in its turn, so that a process that is always there does not draw them all."""
        kind = min(self.kinds, key=lambda kind: (self.kills[kind], self.random.random()))
        wait_until(lambda: self.living("worker"))
        time.sleep(self.random.uniform(0, 1.2))
        with suppress(psutil.NoSuchProcess):
            self.random.choice(wait_until(lambda: self.living(kind))).kill()
            self.kills[kind] += 1

    def living(self, kind):
        if self.coordinator.poll() is not None:
            self.hear_out()
            assert len(self.kept) < self.cases, "the run ended before the kills did"
            self.coordinator = self.cli.start(*self.command)
        found = []
        for process in working_in(self.cli.folder):
            with suppress(psutil.Error):
                found += [process] * (self.kind_of(process) == kind)
        return found

    def kind_of(self, process):
        if process.pid == self.coordinator.pid:
            return "coordinator"
        command = process.cmdline()
        if "-c" in command and "steplab.run.processes" in " ".join(command):
            depth = sum(parent.cmdline() == command for parent in process.parents())
            return next((kind for kind in DEPTHS if DEPTHS[kind] == depth), None)
        return "job" if "submitit.core._submit" in command else None

    def hear_out(self):
        _, errors = self.coordinator.communicate(timeout=900)
        assert "Traceback" not in errors and self.coordinator.returncode in (0, 1, -9), errors
        self.announced += len(re.findall(r"counted: ok", errors))
        self.audit()

    def audit(self):
        path = self.cli.folder / "steplab-results" / "steplab.sqlite"
        if not (self.announced or self.kept or path.exists()):
            assert self.coordinator.returncode == -9  # killed while it was still planning
            return
        with closing(sqlite3.connect(path)) as database:
            assert database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
        assert len(self.cli.json("runs")["runs"]) == 1
        stored = self.cli.results("runs", "latest")
        now = {each["arg"]["label"]: each for each in stored if each["status"] == "ok"}
        assert len({each["arg"]["label"] for each in stored}) == len(stored)
        assert all(each["disrupted"] for each in stored if each["status"] != "ok"), stored
        assert len(now) >= self.announced
        passes = Counter(label for label, _ in calls(self.cli))
        for label, (result, count) in self.kept.items():
            assert now[label]["step_samples_ms"] == result["step_samples_ms"]
            assert passes[label] == count, f"{label} ran again after it was stored"
        self.kept = {label: (result, passes[label]) for label, result in now.items()}


@pytest.mark.parametrize(
    ("launcher", "kills"),
    [
        ("local", 4),
        pytest.param("local", 28, marks=pytest.mark.slow),
        pytest.param("slurm", 30, marks=[pytest.mark.slow, needs_slurm]),
    ],
)
def test_a_run_survives_kills(cli, launcher, kills):
    campaign = Campaign(cli, launcher, cases=12 + 5 * kills, seed=kills)
    while campaign.kills.total() < kills:
        campaign.strike()
    campaign.hear_out()
    for _ in range(2):  # a job that was struck last may be found lost only by the first
        campaign.coordinator = cli.start(*campaign.command)
        campaign.hear_out()
    print(dict(campaign.kills), f"in {campaign.cases} cases")
    assert campaign.coordinator.returncode == 0 and len(campaign.kept) == campaign.cases
    wait_until(lambda: not working_in(cli.folder), 30)


@pytest.mark.parametrize("launcher", ["local", pytest.param("slurm", marks=needs_slurm)])
def test_a_full_disk_loses_no_result(cli, launcher):
    sweep = cli.write("s.toml", HELD.format(top=f'launcher = "{launcher}"'))
    with small_disk(cli.folder / "steplab-results", "2m") as disk:
        run = cli.start("bench", "--sweep", sweep)
        workers_of(cli, "held")
        (first,) = wait_until(lambda: cli.results("runs", "latest"))
        ballast = fill(disk)
        release(cli)
        _, errors = run.communicate(timeout=200)
        assert run.returncode == 2 and "Traceback" not in errors
        assert re.search("disk is full|No space left", errors.splitlines()[-1]), errors
        assert cli.results("runs", "latest") == [first]
        wait_until(lambda: not working_in(cli.folder), 30)
        ballast.unlink()
        results = cli.results("bench", "--resume")
        assert statuses(results) == ["ok"] * 3 and results[0] == first

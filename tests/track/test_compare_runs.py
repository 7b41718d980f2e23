"""`steplab compare` on stores that are written here, so that the truth is known."""

import random
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from msgspec.structs import replace
from scratch_repository import Repo

import steplab
from steplab.bench.result import BenchResult
from steplab.check.result import CheckResult
from steplab.core.controls import Controls
from steplab.core.environment import Environment, Git, Hardware
from steplab.core.setup import Setup
from steplab.store.store import Store
from steplab.track.nightly.result import NightlyResult

SETUP = Setup(device="cpu", batch=8, accum=1, global_batch=8, threads=2)
HERE = Environment(
    host="a",
    platform="Linux",
    hardware=Hardware(cpu="Chip A", cores=2, cpus=2, memory_mb=8000),
    versions={"torch": "2.13"},
    flags={},
)


def timed(name, ms, kind=BenchResult, setup=SETUP, **fields):
    interval = (ms * 0.999, ms * 1.001)
    return kind(workload=name, setup=setup, status="ok", step_ms=ms, step_ci_ms=interval, **fields)


def night(name, ms, control=None, speedup=None):
    interval = speedup and (speedup * 0.995, speedup * 1.005)
    more = {"control_ms": control, "speedup": speedup, "speedup_ci": interval}
    return timed(name, ms, NightlyResult, checked=True, **more)


def ended(name, status, kind=BenchResult):
    return kind(workload=name, setup=SETUP, status=status, reason=f"it is {status}")


class Runs:
    def __init__(self, folder):
        self.folder, self.ids = folder, []

    def add(self, *results, environment=HERE):
        kind = type(results[0]).__name__.removesuffix("Result").lower()
        started = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(days=len(self.ids))
        with Store(self.folder, create=True) as store:
            self.ids.append(store.add_run(results, environment, started, command=kind))

    def compare(self, *runs, **keys):
        found = steplab.compare(*(self.ids[n] for n in runs), store=self.folder, **keys)
        self.cases = {case.workload: case for case in found.cases}
        self.verdicts = {name: case.verdict for name, case in self.cases.items()}
        return found


@pytest.fixture
def runs(tmp_path):
    return Runs(tmp_path / "steplab-results")


def test_the_command_lists_every_difference(cli, runs):
    repo = Repo(cli.folder)
    first, second = repo.commit(), repo.commit("Change the kernel")
    runs.add(
        *(timed(name, 10) for name in ("slow", "fast", "drifted", "breaks", "gone")),
        ended("mended", "oom"),
        environment=replace(HERE, git=Git(commit=first, dirty=False)),
    )
    runs.add(
        *(timed(*pair) for pair in [("slow", 20), ("fast", 5), ("drifted", 12.5), ("mended", 1)]),
        timed("new\x1b[2J", 1),
        ended("breaks", "error"),
        environment=replace(HERE, git=Git(commit=second, dirty=True), versions={"torch": "2.14"}),
    )
    found = cli.json("compare", *runs.ids, status=1)
    assert [(case["workload"], case["verdict"]) for case in found["cases"]] == [
        *[("breaks", "fails"), ("slow", "slower"), ("fast", "faster")],
        *[("mended", "recovers"), ("drifted", "cannot tell")],
    ]
    slow = found["cases"][1]
    assert slow["ratio_ci"][0] < 2 / 1.29 and slow["ratio"] == pytest.approx(2)
    assert [case["workload"] for case in found["only_before"]] == ["gone"]
    text = cli("compare", status=1).stdout
    for words in ("torch 2.13 -> 2.14", "Change the kernel", "had edits", "breaks: it is error"):
        assert words in text
    assert "1 removed, 1 added" in " ".join(text.split()) and "\x1b" not in text


def test_a_history_narrows_the_interval(runs):
    rng = random.Random(0)
    for day in range(20):
        runs.add(
            timed("steady", 10 * rng.gauss(1, 0.001)),
            timed("grows", (10.5 if day >= 18 else 10) * rng.gauss(1, 0.003)),
            timed("jumpy", 10 * rng.lognormvariate(0, 0.3)),
        )
    assert not runs.compare(10, 19)
    assert runs.verdicts == {"steady": "same", "grows": "slower", "jumpy": "cannot tell"}
    assert runs.cases["steady"].history == 18
    assert runs.cases["jumpy"].ratio_ci[1] / runs.cases["jumpy"].ratio > 1.6  # beyond the assumed
    assert runs.compare(10, 19, min_effect="10%") and runs.verdicts["grows"] == "same"


def test_the_control_corrects_for_machine_speed(runs):
    rng = random.Random(1)
    for day in range(12):
        pace = 1.25 if day == 11 else rng.lognormvariate(0, 0.1)
        noise = [pace * rng.gauss(1, 0.004) for _ in range(2)]
        grown = 1.15 if day == 11 else 1
        runs.add(
            night("same", 10 * noise[0], 2 * pace), night("grows", 10 * grown * noise[1], 2 * pace)
        )
    runs.compare(min_effect="5%")
    assert runs.verdicts == {"same": "same", "grows": "slower"}
    assert runs.cases["grows"].basis == "control"
    assert runs.cases["grows"].ratio == pytest.approx(1.15, rel=0.02)


def test_a_slow_machine_is_not_a_slow_case_however_quiet_the_history(runs):
    for day in range(10):
        pace = 1.6 if day == 9 else 1 + day % 3 / 1000
        runs.add(
            night("follows", 10 * pace, 2 * pace), night("ignores", 10 + day % 2 / 100, 2 * pace)
        )
    assert runs.compare() and runs.verdicts["follows"] == "cannot tell"
    assert runs.verdicts["ignores"] == "cannot tell"


def test_a_change_that_the_control_mostly_shares_is_not_reported(runs):
    steps = [4.39, 4.70, 4.56, 3.65, 5.23, 4.44, 4.84, 4.92, 2.90, 4.76]
    controls = [2.14, 2.19, 2.47, 2.34, 2.53, 2.49, 2.38, 2.29, 1.71, 2.42]
    for day, (step, control) in enumerate(zip(steps, controls, strict=True)):
        steady = control if day < 8 else 2.3
        runs.add(night("follows", step, control), night("alone", step, steady))
    runs.compare()
    assert runs.verdicts == {"follows": "cannot tell", "alone": "slower"}


def test_speed_ups_settle_only_what_the_times_show_too(runs):
    runs.add(*(night(name, 10, speedup=2) for name in ("case", "eager", "both")))
    runs.add(
        night("case", 12, speedup=2 / 1.2),
        night("eager", 10, speedup=2 / 1.2),
        night("both", 12, speedup=2),
    )
    runs.compare(min_effect="10%")
    assert runs.verdicts == {"case": "slower", "eager": "cannot tell", "both": "cannot tell"}
    assert runs.cases["case"].basis == "speedup"


def test_unchanged_runs_of_many_cases_seldom_fail(runs):
    rng, state = random.Random(2), [0.0] * 12
    for _ in range(24):
        state = [0.6 * each + rng.gauss(0, 0.02) for each in state]
        runs.add(*(timed(f"model{n}", 10 * (1 + each)) for n, each in enumerate(state)))
    verdicts = Counter()
    for _ in range(10):
        runs.compare(*rng.sample(range(24), 2))
        verdicts.update(runs.verdicts.values())
    assert verdicts["cannot tell"] >= 119 and not verdicts["same"]


def test_different_hardware_is_reported_and_gets_no_verdict(cli, runs):
    runs.add(timed("a", 10))
    there = replace(HERE, hardware=replace(HERE.hardware, cpu="Chip B"))
    runs.add(timed("a", 30), environment=there)
    text = " ".join(cli("compare").stdout.split())
    assert "Different hardware" in text and "Chip A" in text and "Chip B" in text
    assert "cannot tell 3.000×" in text


def test_checks_compare_by_status(runs):
    changes = {
        ("ok", "ok"): "passes",
        ("ok", "inconclusive"): "fails",
        ("inconclusive", "wrong"): "fails",
        ("wrong", "wrong"): "still fails",
        ("wrong", "ok"): "recovers",
        ("ok", "skipped"): "skipped",
    }
    for side in (0, 1):
        runs.add(*(ended(str(pair), pair[side], CheckResult) for pair in changes))
    assert not runs.compare()
    assert runs.verdicts == {str(pair): verdict for pair, verdict in changes.items()}
    runs.add(timed(str(("wrong", "wrong")), 1))
    runs.compare(1, 2)
    assert list(runs.verdicts.values()) == ["cannot tell"]


def test_runs_that_cannot_be_compared(runs):
    runs.add(timed("a", 10))
    with pytest.raises(steplab.InputError, match="no bench run before"):
        runs.compare()
    with pytest.raises(steplab.InputError, match="with itself"):
        runs.compare(0, 0)
    runs.add(timed("a", 10, setup=replace(SETUP, precision="bf16")))
    found = runs.compare()
    assert not found and "nothing was compared" in found.notes[0]
    assert found.only_after[0].case == "a precision=bf16"


def test_runs_in_which_everything_failed_are_no_pass(runs):
    for _ in range(2):
        runs.add(ended("a", "oom"))
    assert not runs.compare() and runs.verdicts == {"a": "still fails"}


def test_a_case_that_an_interrupted_run_did_not_reach_is_no_pass(runs):
    first, second = timed("a", 10), timed("b", 10)
    runs.add(first, second)
    with Store(runs.folder) as store:
        run = store.begin("bench", Controls(), HERE, {"a": first.case(), "b": second.case()})
        store.add(run, "a", first, HERE)
    assert not runs.compare() and runs.verdicts["b"] == "missing"

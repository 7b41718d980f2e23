"""Changes that are spread over many nights, in stores that were written directly."""

import random
from pathlib import Path

import pytest
from night_stores import Nights, place, result

from steplab.track.changes.in_store import acknowledge


@pytest.fixture
def nights(tmp_path):
    return Nights(tmp_path)


def ramp(before, over, after, low, high, seed=0):
    rng = random.Random(seed)
    rising = [low + (high - low) * (n + 1) / over for n in range(over)]
    return [level * rng.gauss(1, 0.01) for level in [low] * before + rising + [high] * after]


@pytest.mark.parametrize(
    ("field", "worse"),
    [("step_ms", 26), ("speedup", 15), ("peak_memory_mb", 26), ("compile_s", 30)],
)
def test_a_drift_is_a_regression_until_it_is_fixed(nights, field, worse):
    nights.series(ramp(20, 25, 10, 20, worse), field)
    (change,) = nights.changes()
    assert change.kind == "regression" and change.failing
    assert (change.index, change.end_index) == pytest.approx((20, 44), abs=3)
    assert (change.before, change.after) == pytest.approx((20, worse), rel=0.02)
    assert nights.changes(min_effect=0.6) == []
    nights.series(ramp(4, 0, 0, 20, 20, seed=1), field)
    assert [(c.kind, c.open) for c in nights.changes()] == [
        ("improvement", False),
        ("regression", False),
    ]


@pytest.mark.parametrize(("step", "control"), [(13, 1.3), (10, 0.7)])
def test_neither_a_machine_nor_a_control_that_drifts_is_a_regression(nights, step, control):
    pairs = zip(ramp(10, 40, 0, 10, step), ramp(10, 40, 0, 1, control, seed=1), strict=True)
    for step_ms, control_ms in pairs:
        nights.add(result(step_ms=step_ms, control_ms=control_ms))
    assert nights.change_kinds() == []


def test_an_acknowledged_drift_fails_again_when_it_has_grown(nights):
    values = ramp(10, 80, 0, 10, 16)
    nights.series(values[:40])
    acknowledge(nights.store, ["all"], "known", 0.01)
    nights.series(values[40:48])
    assert [change.failing for change in nights.changes()] == [False]
    nights.series(values[48:])
    assert [change.failing for change in nights.changes()] == [True]


def test_changes_and_the_report_give_its_size_span_and_commits(nights, cli):
    for night, value in enumerate(ramp(20, 25, 10, 20, 26)):
        nights.add(result(step_ms=value), environment=place(f"{night:02}" * 20))
    (change,) = cli.json("changes", status=1)["changes"]
    first, last = change["index"], change["end_index"]
    why = change["explanation"]
    assert (int(why["commit_before"][:2]), int(why["commit_after"][:2])) == (first - 1, last)
    said = f"{change['ratio'] - 1:+.1%} in a drift over {last - first + 1} runs"
    assert said in " ".join(cli("changes", status=1).stdout.split())
    assert said in Path(cli.json("report")["path"]).read_text()

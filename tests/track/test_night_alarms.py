"""Which regressions a night reports, on simulated machines."""

import math
import random
from functools import partial

import pytest
from night_stores import OPERATORS, Nights, result

from steplab.track.changes.in_store import acknowledge


@pytest.fixture
def nights(tmp_path):
    return Nights(tmp_path)


class Machine:
    """Its speed differs from night to night. The control sees only part of that."""

    def __init__(self, drift=0.0, seed=0):
        self.rng, self.drift, self.pace = random.Random(seed), drift, 1.0

    def next_night(self):
        self.pace = math.exp(self.rng.uniform(-self.drift, self.drift))

    def case(self, name="net", tanh=1.0, every=1.0, **fields):
        def measure():
            pace = self.pace * self.rng.lognormvariate(0, 0.01 + self.drift / 10)
            times = OPERATORS | {"aten::tanh": OPERATORS["aten::tanh"] * tanh}
            operators = {
                operator: ms * every * pace * self.rng.lognormvariate(0, 0.01 + self.drift / 5)
                for operator, ms in times.items()
            }
            control = self.pace**0.7 * self.rng.lognormvariate(0, 0.01)
            return result(name, operators=operators, control_ms=control, **fields)

        return measure

    def run(self, nights, count, *cases):
        outcomes = []
        for _ in range(count):
            self.next_night()
            outcomes.append(nights.night(*(cases or [self.case()])))
        return outcomes


@pytest.mark.parametrize("seed", range(3))
def test_unchanged_nights_on_a_drifting_machine_raise_nothing(tmp_path, seed):
    machine = Machine(drift=0.25, seed=seed)
    cases = [machine.case(str(number)) for number in range(10)]
    assert all(machine.run(Nights(tmp_path), 11, *cases))


@pytest.mark.parametrize(
    ("before", "slower"), [(1, {"tanh": 6}), (5, {"tanh": 4}), (5, {"every": 2})]
)
def test_a_large_slow_down_is_raised_on_its_first_night_and_until_it_is_fixed(
    nights, before, slower
):
    machine = Machine(drift=0.15)
    machine.run(nights, before)
    nights.measured = 0
    outcomes = machine.run(nights, 5, machine.case(**slower))
    assert not any(outcomes) and nights.measured == 2
    assert len({change.id for outcome in outcomes for change in outcome.changes}) == 1
    (change,) = outcomes[0].changes
    assert (change.index, change.confirmed) == (before, True)
    if "tanh" in slower:
        assert change.explanation.operators[0].name == "aten::tanh"
    assert all(machine.run(nights, 4))


def test_a_regression_of_one_night_ends_on_the_next(nights):
    machine = Machine()
    machine.run(nights, 6)
    assert not machine.run(nights, 1, machine.case(tanh=5))[0]
    assert all(machine.run(nights, 4))
    assert nights.change_kinds() == [("improvement", "time", 7), ("regression", "time", 6)]


def test_a_small_slow_down_is_raised_by_its_third_night(nights):
    machine = Machine()
    nights.series([machine.case()().step_ms for _ in range(40)])
    assert not machine.run(nights, 3, machine.case(every=1.05))[-1]


def test_a_spike_is_measured_again_and_replaced(nights):
    machine = Machine()
    machine.run(nights, 6)
    tries = iter([machine.case(every=3), machine.case()])
    outcome = nights.night(lambda: next(tries)())
    (kept,) = outcome.results
    assert outcome and outcome.changes == []
    assert kept.step_ms < 11 < kept.retests[0].values[0] and not kept.retests[0].confirmed


def test_waiting_for_a_core_is_no_regression(nights):
    machine = Machine()
    machine.run(nights, 12)
    assert all(machine.run(nights, 4, machine.case(every=2, waited=0.5)))


def test_a_second_regression_is_not_hidden_by_the_acknowledged_first(nights):
    machine = Machine()
    machine.run(nights, 10)
    (first,) = machine.run(nights, 1, machine.case(tanh=4))
    acknowledge(nights.store, [first.changes[0].id], "known", 0.01)
    assert machine.run(nights, 1, machine.case(tanh=4))[0]
    assert not any(machine.run(nights, 4, machine.case(tanh=12)))


@pytest.mark.parametrize(("status", "is_flaky"), [("error", True), ("wrong", False)])
def test_a_crash_that_does_not_recur_is_flaky_and_a_wrong_result_always_counts(
    nights, status, is_flaky
):
    nights.night(result)
    tries = iter([status, "ok"])
    outcome = nights.night(lambda: result(status=next(tries)))
    assert bool(outcome) == is_flaky and "flaky" in outcome.results[0].notes[0]


def test_a_case_that_never_passed_fails_the_job_until_it_is_acknowledged(nights):
    assert not nights.night(result, lambda: result("bad", "timeout"))
    acknowledge(nights.store, ["all"], "too large", 0.01)
    assert nights.night(result, lambda: result("bad", "oom"))
    assert not nights.night(result, lambda: result("bad", "wrong"))


def in_turn(*measurements):
    tries = iter(measurements)
    return lambda: next(tries)()


def failure(status):
    return lambda: result(status=status, reason="it broke")


@pytest.mark.parametrize("status", ["oom", "error", "timeout", "inconclusive", "skipped"])
@pytest.mark.parametrize("failed", [(0, 1), (0,), (1,)])
def test_a_retest_that_fails_does_not_clear_a_regression(nights, status, failed):
    machine = Machine()
    machine.run(nights, 6)
    slow = machine.case(every=2)
    outcome = nights.night(
        in_turn(slow, *(failure(status) if n in failed else slow for n in (0, 1)))
    )
    (change,) = outcome.changes
    assert not outcome and (change.kind, change.index, change.confirmed) == ("regression", 6, None)
    assert any(status in note for note in outcome.results[0].notes)


@pytest.mark.parametrize(("every", "confirmed"), [(2, True), (1, None)])
def test_the_next_night_settles_what_could_not_be_measured_again(nights, every, confirmed):
    machine = Machine()
    machine.run(nights, 6)
    nights.night(in_turn(machine.case(every=2), failure("oom"), failure("oom")))
    (outcome,) = machine.run(nights, 1, machine.case(every=every))
    (change,) = (each for each in outcome.changes if each.kind == "regression")
    assert (bool(outcome), change.index, change.confirmed) == (every == 1, 6, confirmed)


def test_a_measurement_at_the_old_level_refutes_an_alarm_after_a_failed_one(nights):
    machine = Machine()
    machine.run(nights, 6)
    assert nights.night(in_turn(machine.case(every=2), failure("error"), machine.case()))


def test_a_flaky_crash_does_not_hide_a_regression(nights):
    machine = Machine()
    machine.run(nights, 6)
    outcome = nights.night(in_turn(failure("error"), *[machine.case(every=2)] * 3))
    assert [(c.kind, c.confirmed, c.failing) for c in outcome.changes] == [
        ("regression", True, True)
    ]
    assert "flaky" in outcome.results[0].notes[0]


def test_a_cached_compile_does_not_refute_a_slow_cold_one(nights):
    for _ in range(8):
        nights.add(result(compile_s=10.0, compile_cache="cold"))
    cold = partial(result, compile_s=40.0, compile_cache="cold")
    cached = partial(result, compile_s=1.0, compile_cache="cached")
    assert not nights.night(in_turn(cold, cached, cached))


def test_a_drift_fails_the_night_and_an_acknowledged_one_hides_no_jump(nights):
    machine = Machine()
    for night in range(40):
        nights.add(machine.case(every=1.008**night)())
    (outcome,) = machine.run(nights, 1, machine.case(every=1.008**40))
    (change,) = outcome.changes
    assert not outcome and change.end_run and change.ratio == pytest.approx(1.008**40, rel=0.05)
    acknowledge(nights.store, [change.id], "known", 0.01)
    nights.measured = 0
    for night in range(41, 47):
        assert machine.run(nights, 1, machine.case(every=1.008**night))[0]
    assert nights.measured == 0
    assert not any(machine.run(nights, 5, machine.case(every=1.008**46 * 1.12)))


def test_a_drift_that_was_confirmed_piece_by_piece_becomes_one_change(nights):
    machine = Machine()
    machine.run(nights, 15)
    for night in range(25):
        machine.run(nights, 1, machine.case(every=1.015**night))
    outcome = machine.run(nights, 6, machine.case(every=1.015**25))[-1]
    (change,) = outcome.changes
    assert not outcome and change.ratio == pytest.approx(1.015**25, rel=0.03)

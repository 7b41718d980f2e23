"""A history continues across the upgrade after which step times include periodic costs."""

import pytest
from night_stores import Nights, result

from steplab.bench.result import BenchResult


def night(step_ms, median_ms=None, samples=(), periods=()):
    """Its baseline takes 20 ms."""
    figures = {"step_ms": step_ms, "speedup": 20 / step_ms}
    made = result(**figures)
    made.bench = BenchResult.of(
        made.case(),
        "ok",
        median_step_ms=median_ms,
        median_speedup=median_ms and 20 / median_ms,
        step_samples_ms=list(samples),
        periods=list(periods),
        **figures,
    )
    return made


def after_median_nights(folder, samples):
    nights = Nights(folder)
    for number in range(12):
        nights.add(night(20 + number % 3 / 100, samples=samples))
    return nights


@pytest.mark.parametrize("samples", [[20.0] * 8, ([20.0] * 9 + [420.0]) * 5])
def test_a_periodic_cost_that_older_results_left_out_is_not_a_change(cli, samples):
    nights = after_median_nights(cli.folder, samples)
    for _ in range(4):
        nights.night(lambda: night(60, 20, periods=[10]))
    assert nights.change_kinds() == [] and nights.measured == 0
    assert '"slower"' not in cli("compare", nights.runs[11], nights.runs[12], "--json").stdout
    nights.night(lambda: night(100, 20, periods=[10]))
    assert ("regression", "time", 16) in nights.change_kinds()


@pytest.mark.parametrize(("step_ms", "median_ms"), [(60, 20), (80, 40)])
def test_a_real_change_on_the_night_of_the_upgrade_is_found(tmp_path, step_ms, median_ms):
    nights = after_median_nights(tmp_path, [20.0] * (50 if median_ms == 20 else 8))
    nights.night(lambda: night(step_ms, median_ms, periods=[10]))
    assert ("regression", "time", 12) in nights.change_kinds()

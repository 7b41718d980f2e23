"""The detector on seeded series. benchmarks/changes.py measures it on more."""

import json

import numpy as np
import pytest

from steplab.history.detection import find_shifts


def remembered(rng):
    noise = rng.normal(0, 0.01, 100)
    for at in range(1, 100):
        noise[at] = 0.6 * noise[at - 1] + 0.8 * noise[at]
    return noise


NOISES = {
    "gaussian": lambda rng: rng.normal(0, 0.01, 100),
    "heavy-tailed": lambda rng: 0.01 * rng.standard_t(3, 100),
    "autocorrelated": remembered,
    "spikes": lambda rng: rng.normal(0, 0.01, 100) + 0.2 * (rng.random(100) < 0.05),
    "drift": lambda rng: rng.normal(0, 0.01, 100) + np.linspace(0, 0.1, 100),
}


def places(values, **keys):
    return [shift.index for shift in find_shifts(values, **keys)]


def series(noise, at=0, size=0.0):
    return 100 * (1 + noise) * (1 + size * (np.arange(len(noise)) >= at))


@pytest.mark.parametrize("noise", NOISES)
def test_a_step_is_found_and_an_unchanged_series_is_left_alone(noise):
    rng, hits = np.random.default_rng(7), 0
    for _ in range(50):
        at = rng.integers(15, 86)
        found = places(series(NOISES[noise](rng), at, rng.choice([-0.05, 0.05])))
        hits += len(found) == 1 and abs(found[0] - at) <= 5
    assert hits >= 46
    assert sum(bool(places(series(NOISES[noise](rng)))) for _ in range(100)) <= 4


def test_a_level_needs_three_nights():
    rng = np.random.default_rng(8)
    noises = [NOISES["gaussian"](rng) for _ in range(50)]
    assert sum(places(series(noise, 97, 0.05)) == [97] for noise in noises) >= 46
    assert sum(bool(places(series(noise, 98, 0.5))) for noise in noises) <= 1


def test_the_minimum_effect():
    values = series(NOISES["gaussian"](np.random.default_rng(9)) / 50, 40, 0.005)
    assert (places(values), places(values, min_effect=0.002)) == ([], [40])


@pytest.mark.parametrize("unit", [1e-200, 1, 1e200, -1])
def test_the_unit_plays_no_part(unit):
    values = series(
        series(NOISES["gaussian"](np.random.default_rng(10)), 30, 0.1) / 100 - 1, 60, -0.2
    )
    one, two = find_shifts(values * unit)
    assert (one.index, two.index) == (30, 60)
    assert (one.before / unit, two.after / unit) == pytest.approx((100, 88), rel=0.01)


def test_gaps_zeros_and_short_series():
    assert places([None, *[0] * 10, float("nan"), *[5] * 10]) == [12]
    assert places([]) == places([1, 9]) == places([3] * 50) == []


@pytest.mark.parametrize(
    ("name", "otava"), [("rtt", 0.57), ("treeherder", 0.53), ("tigerbeetle", 0.55)]
)
def test_public_histories(shared, name, otava):
    matches = marks = 0
    for row in json.loads((shared / "data/changes" / name / "labelled.json").read_text()).values():
        free, labels = places(row["values"]), sorted(row["labels"][0])
        marks += len(free) + len(labels)
        for label in labels:
            if near := [at for at in free if abs(at - label) <= 5]:
                free.remove(near[0])
                matches += 1
    assert 2 * matches / marks > otava

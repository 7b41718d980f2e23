"""Seeded checks that a 95% interval holds the truth about that often."""

import math
import random

import pytest

from steplab.core import stats

TRIALS = 300


def noise(rng, count, memory):
    level, series = rng.gauss(0, 1), []
    for _ in range(count):
        level = memory * level + math.sqrt(1 - memory**2) * rng.gauss(0, 1)
        series.append(level)
    return series


def coverage(estimate, truth):
    rng = random.Random(0)
    return sum((e := estimate(rng)).low <= truth <= e.high for _ in range(TRIALS)) / TRIALS


@pytest.mark.parametrize(("count", "memory"), [(6, 0), (12, 0), (100, 0), (100, 0.6), (300, 0.9)])
def test_the_median_of_skewed_and_correlated_samples(count, memory):
    def estimate(rng):
        return stats.median([math.exp(0.3 * x) for x in noise(rng, count, memory)])

    assert coverage(estimate, 1) >= 0.91


def test_the_interval_narrows_as_theory_says():
    found = stats.median([100 + x for x in noise(random.Random(1), 2000, 0)])
    assert found.spread * 100 == pytest.approx(1.96 * 1.253 / math.sqrt(2000), rel=0.3)


def test_the_mean_of_bursts():
    def estimate(rng):
        return stats.mean([(i % 4 == 0) * (4 + 0.4 * x) for i, x in enumerate(noise(rng, 80, 0))])

    assert coverage(estimate, 1) >= 0.92
    assert estimate(random.Random(0)).spread < 0.15


@pytest.mark.parametrize("count", [4, 10, 60])
def test_the_ratio_under_drift_and_spikes(count):
    def estimate(rng):
        drift = [math.exp(0.2 * x) for x in noise(rng, count, 0.9)]
        tops, bottoms = (
            [scale * d * rng.gauss(1, 0.02) * (3 if rng.random() < 0.05 else 1) for d in drift]
            for scale in (1.25, 1)
        )
        return stats.ratio(tops, bottoms)

    assert coverage(estimate, 1.25) >= 0.91
    assert count < 60 or estimate(random.Random(0)).spread < 0.02


def test_the_ratio_of_groups_that_each_have_a_bias():
    def estimate(rng):
        tops = [bias * rng.gauss(1, 0.01) for _ in range(5) for bias in [rng.gauss(1, 0.02)] * 20]
        return stats.ratio(tops, [1] * 100, range(0, 100, 20))

    assert coverage(estimate, 1) >= 0.91

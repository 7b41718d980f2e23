"""Accuracy and speed of the change detector.

    python benchmarks/changes.py [--seed N] [--count N] [--data ../shared/data/changes]

The defaults were chosen on seeds below 100. Made-up series have 100 nights and 1% noise.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from steplab.history.detection import find_all_shifts, find_shifts

MARGIN = 5
NIGHTS = 100
OTAVA = {"rtt": 0.57, "treeherder": 0.53, "tigerbeetle": 0.55}


def gaussian(rng, n):
    return rng.normal(0, 0.01, n)


def heavy_tailed(rng, n):
    """Student's t with 3 degrees of freedom and a scale of 1%: its deviation is 1.7%."""
    return 0.01 * rng.standard_t(3, n)


def autocorrelated(rng, n):
    return lfilter([0.8], [1, -0.6], gaussian(rng, n + 20))[20:]


def spikes(rng, n):
    """One night in twenty is 5 to 30% slower."""
    return gaussian(rng, n) + (rng.random(n) < 0.05) * rng.uniform(0.05, 0.3, n)


NOISES = (gaussian, heavy_tailed, autocorrelated, spikes)
NO_SHIFT = {
    "drift of 3%": lambda rng, n: gaussian(rng, n) + np.linspace(0, 0.03, n),
    "drift of 10%": lambda rng, n: gaussian(rng, n) + np.linspace(0, 0.1, n),
    "a wave of 3%": lambda rng, n: (
        gaussian(rng, n) + 0.03 * np.sin(np.arange(n) / 16 + rng.random() * 7)
    ),
    "a random walk": lambda rng, n: np.cumsum(gaussian(rng, n)) / 2,
    "noise on a random walk": lambda rng, n: gaussian(rng, n) + np.cumsum(gaussian(rng, n)) / 10,
    "two modes": lambda rng, n: gaussian(rng, n) + 0.2 * (rng.random(n) < rng.uniform(0.1, 0.5)),
    "rounded to 2%": lambda rng, n: np.round(gaussian(rng, n) / 0.04 + rng.random()) * 0.02,
    "10 nights": lambda rng, n: gaussian(rng, 10),
    "30 nights": lambda rng, n: autocorrelated(rng, 30),
    "365 nights": lambda rng, n: autocorrelated(rng, 365),
}


def stepped(noise, steps):
    values = 100 * (1 + noise)
    for index, size in steps.items():
        values[index:] *= 1 + size
    return values


def tally(values, labels):
    """Matches, detections and labels. A detection matches at most one label within the margin."""
    found = [shift.index for shift in find_shifts(values)]
    free, matches = list(found), 0
    for label in sorted(labels):
        if near := [index for index in free if abs(index - label) <= MARGIN]:
            free.remove(near[0])
            matches += 1
    return np.array([matches, len(found), len(labels)])


def f1(counts):
    return 2 * counts[0] / (counts[1] + counts[2])


def alarms(rng, noise, count):
    return np.mean([bool(find_shifts(stepped(noise(rng, NIGHTS), {}))) for _ in range(count)])


def trials(rng, noise, count, steps):
    """`steps()` gives one series' steps, by index."""
    drawn = (steps() for _ in range(count))
    return sum(tally(stepped(noise(rng, NIGHTS), each), list(each)) for each in drawn)


def made_up(rng, count):
    def one(size):
        return lambda: {int(rng.integers(15, 86)): size * rng.choice([-1, 1])}

    def three():
        places = np.array([25, 50, 75]) + rng.integers(-5, 6, 3)
        return {int(at): rng.choice([0.02, 0.05, 0.1]) * rng.choice([-1, 1]) for at in places}

    print("noise           F1 2%  F1 5%  F1 10% F1 all alarms 3 nights  F1, three steps")
    pooled = np.zeros(3)
    for noise in NOISES:
        cells = [trials(rng, noise, count, one(size)) for size in (0.02, 0.05, 0.1)]
        fresh = trials(rng, noise, count, lambda: {NIGHTS - 3: 0.05})
        pooled += sum(cells)
        scores = "  ".join(f"{f1(cell):.3f}" for cell in (*cells, sum(cells)))
        print(
            f"{noise.__name__:15} {scores}  {alarms(rng, noise, 3 * count):5.1%}  "
            f"{fresh[0] / count:6.1%}    {f1(trials(rng, noise, count, three)):.3f}"
        )
    print(f"pooled F1 with one step: {f1(pooled):.3f}")
    for name, noise in NO_SHIFT.items():
        print(f"alarms with {name}: {alarms(rng, noise, count):.1%}")
    on_drift = trials(rng, NO_SHIFT["drift of 10%"], count, one(0.05))
    print(f"F1 of a 5% step on a drift of 10%: {f1(on_drift):.3f}")


def ceiling(rng, count):
    """For autocorrelated noise: the likelihood-ratio test, told the true noise and that there is
    at most one step, at the threshold that gives 2% alarms."""

    def white(rows):
        return lfilter([1, -0.6], [1], rows)[..., 1:]

    steps = white(1.0 * (np.arange(NIGHTS) >= np.arange(3, NIGHTS - 2)[:, None]))
    steps -= steps.mean(axis=1, keepdims=True)
    steps /= np.linalg.norm(steps, axis=1, keepdims=True)

    def scores(size, at):
        return np.abs(steps @ white(autocorrelated(rng, NIGHTS) + size * (np.arange(NIGHTS) >= at)))

    limit = np.quantile([scores(0, 0).max() for _ in range(10 * count)], 0.98)
    counts = np.zeros(3)
    for size in (0.02, 0.05, 0.1):
        for at in rng.integers(15, 86, 10 * count):
            own = scores(size, at)
            found = own.max() > limit
            counts += found and abs(own.argmax() + 3 - at) <= MARGIN, found, 1
    print(f"autocorrelated, by a test that is told the noise: F1 {f1(counts):.3f}")


def labelled(folder):
    for name, otava in OTAVA.items():
        rows = json.loads((folder / name / "labelled.json").read_text("utf-8")).values()
        counts = [tally(row["values"], row["labels"][0]) for row in rows]
        halves = (
            f"; tuned on {f1(sum(counts[::2])):.2f}, held out {f1(sum(counts[1::2])):.2f}"
            if counts[1:]
            else ""
        )
        matches, found, labels = sum(counts)
        print(
            f"{name}: F1 {f1(sum(counts)):.2f} (Otava {otava}){halves}; "
            f"{matches} of {labels} labels, {found} detections"
        )


def speed(rng):
    def series(number, length):
        places = rng.integers(3, length - 3, length // 180)
        return stepped(
            NOISES[number % 4](rng, length), {at: rng.choice([-1, 1]) / 20 for at in places}
        )

    for count, length in ((2000, 365), (1, 100_000), (1, 1_000_000)):
        batch = [series(number + 2, length) for number in range(count)]
        start = time.process_time()
        find_all_shifts(batch)
        print(f"{count:,} series of {length:,}: {time.process_time() - start:.1f} CPU seconds")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--count", type=int, default=500, help="series in each cell")
    parser.add_argument("--data", type=Path, default=Path("../shared/data/changes"))
    options = parser.parse_args()
    made_up(np.random.default_rng(options.seed), options.count)
    ceiling(np.random.default_rng(options.seed), options.count)
    if options.data.is_dir():
        labelled(options.data)
    speed(np.random.default_rng(options.seed))

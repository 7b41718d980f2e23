"""Accuracy and speed of the change detector.

    python benchmarks/changes.py [--seed N] [--count N] [--data DIR] [--steps-only]

The defaults were chosen on seeds below 100. Synthetic series have 100 nights and 1% noise.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
from scipy.signal import lfilter

from steplab.track.changes.detection import Drift, find_changes, find_shifts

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
NO_CHANGE = {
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


def ramp(size, start, end, nights=NIGHTS, curve=lambda share: share):
    return 1 + size * curve(np.clip((np.arange(nights) - start) / (end - start), 0, 1))


DRIFTS = {
    "+3% over all 100 nights": ramp(0.03, 0, 99),
    "+5% over all": ramp(0.05, 0, 99),
    "+10% over all": ramp(0.1, 0, 99),
    "+20% over all": ramp(0.2, 0, 99),
    "doubling over all": 2 ** (np.arange(NIGHTS) / 99),
    "+10% over 10 nights": ramp(0.1, 45, 55),
    "+10% over 25": ramp(0.1, 40, 65),
    "+30% over 4": ramp(0.3, 48, 52),
    "+30% over 10": ramp(0.3, 45, 55),
    "+30% over 25": ramp(0.3, 40, 65),
    "-30% over 50": ramp(-0.3, 20, 70),
    "+20% over the last 15": ramp(0.2, 84, 99),
    "+20% over the first 20": ramp(0.2, 0, 20),
    "+30%, ever faster": ramp(0.3, 0, 99, curve=lambda share: share**3),
    "+30%, ever slower": ramp(0.3, 0, 99, curve=np.sqrt),
    "+30% in an S": ramp(0.3, 20, 80, curve=lambda share: share**2 * (3 - 2 * share)),
    "+1.5% every 4th night": 1.015 ** (np.arange(NIGHTS) // 4),
    "+2% every 10th": 1.02 ** (np.arange(NIGHTS) // 10),
    "+15% twice, over 15 each": ramp(0.15, 15, 30) * ramp(0.15, 65, 80),
    "+40% over 30, then -10% over 20": ramp(0.4, 10, 40) * ramp(-0.1, 60, 80),
    "+40% over all, with a step of -10%": ramp(0.4, 0, 99) * ramp(-0.1, 49, 50),
    "+30% over all of 15 nights": ramp(0.3, 0, 14, 15),
    "+20% over 60 of 365": ramp(0.2, 200, 260, 365),
    "+30% over 25 of 2,000": ramp(0.3, 1200, 1225, 2000),
}


def drifting(rng, n):
    return gaussian(rng, n) + np.linspace(0, 0.1, n)


def stepped(noise, steps):
    values = 100 * (1 + noise)
    for index, size in steps.items():
        values[index:] *= 1 + size
    return values


def tally(values, labels, drifts=True):
    """Matches, detections and labels. A detection matches at most one label within the margin."""
    found = [each.index for each in detect(values) if drifts or not isinstance(each, Drift)]
    free, matches = list(found), 0
    for label in sorted(labels):
        if near := [index for index in free if abs(index - label) <= MARGIN]:
            free.remove(near[0])
            matches += 1
    return np.array([matches, len(found), len(labels)])


def f1(counts):
    return 2 * counts[0] / (counts[1] + counts[2])


def alarms(rng, noise, count):
    return np.mean([bool(detect(stepped(noise(rng, NIGHTS), {}))) for _ in range(count)])


def trials(rng, noise, count, steps, drifts=True):
    """`steps()` gives one series' steps, by index."""
    drawn = (steps() for _ in range(count))
    return sum(tally(stepped(noise(rng, NIGHTS), each), list(each), drifts) for each in drawn)


def report_steps(rng, count):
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
    for name, noise in NO_CHANGE.items():
        print(f"alarms with {name}: {alarms(rng, noise, count):.1%}")
    on_drift = trials(rng, drifting, count, one(0.05), drifts=False)
    print(f"F1 of a 5% step on a drift of 10%: {f1(on_drift):.3f}")


def report_drifts(rng, count):
    """A drift is "found" if a change is reported in its direction, and "sized" if all reported
    changes add up to within 25% of it. The last column is the median error of its ends."""
    print(f"{'found / sized':34}", *(f"{noise.__name__:15}" for noise in NOISES), "ends off by")
    for name, shape in DRIFTS.items():
        moving = np.flatnonzero(np.diff(shape)) + 1
        truth, cells, ends = np.log(shape[-1] / shape[0]), [], []
        for noise in NOISES:
            hits = np.zeros(2)
            for _ in range(count):
                found = detect(100 * shape * (1 + noise(rng, len(shape))))
                sizes = np.array([np.log(each.after / each.before) for each in found]) / truth
                hits += (sizes > 0).any(), abs(sizes.sum() - 1) <= 0.25
                if own := [each for each in found if isinstance(each, Drift)]:
                    ends += [abs(own[0].index - moving[0]), abs(own[-1].end - moving[-1])]
            cells.append("{:4.0%} / {:4.0%}    ".format(*hits / count))
        print(f"{name:34}", *cells, f"{np.median(ends):.0f}" if ends else "")


def report_best_possible(rng, count):
    """An upper bound for autocorrelated noise: a likelihood-ratio test that knows the true noise
    and that there is at most one step, with its threshold set for 2% false alarms."""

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


def report_public_data(folder):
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


def report_speed(rng):
    def series(number, length):
        places = rng.integers(3, length - 3, length // 180)
        return stepped(
            NOISES[number % 4](rng, length), {at: rng.choice([-1, 1]) / 20 for at in places}
        )

    for count, length in ((2000, 365), (1, 100_000), (1, 1_000_000)):
        batch = [series(number + 2, length) for number in range(count)]
        start = time.process_time()
        for values in batch:
            detect(values)
        print(f"{count:,} series of {length:,}: {time.process_time() - start:.1f} CPU seconds")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1000)
    parser.add_argument("--count", type=int, default=500, help="series in each cell")
    parser.add_argument("--data", type=Path, default=Path("../shared/data/changes"))
    parser.add_argument("--steps-only", action="store_true", help="without the search for drift")
    options = parser.parse_args()
    detect = find_shifts if options.steps_only else find_changes
    report_steps(np.random.default_rng(options.seed), options.count)
    report_drifts(np.random.default_rng(options.seed), options.count // 5)
    report_best_possible(np.random.default_rng(options.seed), options.count)
    if options.data.is_dir():
        report_public_data(options.data)
    report_speed(np.random.default_rng(options.seed))

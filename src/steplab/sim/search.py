"""Searches for the best cuts for each schedule.

If there are few ways to cut the model, it tries them all. Otherwise it starts from balanced cuts,
and keeps the best of many random changes. The generator is seeded and there is no time limit, so
the same costs always give the same plan.
"""

import itertools
import math
from bisect import bisect_right
from collections import defaultdict

import numpy as np

from steplab.sim.events import Array
from steplab.sim.pipeline import PipelineEstimate
from steplab.sim.schedules import ScheduleOrder
from steplab.sim.stages import GroupSums

_EXHAUSTIVE = 400
_POPULATION = 128
_KEPT = 8
_EXTRA_EFFORT = 150_000
_TIE = 1e-3
"""Breaks ties in favour of even memory, which may cost at most this share of the step time."""


class OrderCandidate:
    """One order, and the best cuts found for it so far."""

    def __init__(self, model: GroupSums, order: ScheduleOrder) -> None:
        self.model, self.order = model, order
        self._estimate = PipelineEstimate(model, order)
        self.kept = np.zeros((model.machine.ranks * order.loops + 1, 0), int)
        self._scores = np.zeros((2, 0))
        self._fastest = math.inf

    @property
    def score(self) -> tuple[float, float]:
        """Bytes over the memory limit, then time."""
        return self._scores[0, 0], self._scores[1, 0]

    def may_beat(self, other: "OrderCandidate") -> bool:
        """Whether more search could beat `other`: some cuts were faster but did not fit
        in memory."""
        return (0, self._fastest) < min(self.score, other.score)

    def offer(self, bounds: Array) -> None:
        step, memory = self._estimate(bounds)
        limit = self.model.machine.memory_limit
        over = np.maximum(0, memory - (math.inf if limit is None else limit))
        excess = over.max(0) + 0.1 * over.mean(0)  # the mean gives the search a slope to follow
        fullest = memory.max(0) / np.maximum(1, memory.sum(0))
        scores = np.hstack([self._scores, [excess, (step + 1e-12) * (1 + _TIE * fullest)]])
        ranked = np.lexsort(scores[::-1])
        scores = scores[:, ranked]
        # Equal scores are nearly always the same cuts, and would crowd out the others.
        fresh = np.flatnonzero(np.append(True, (scores[:, 1:] != scores[:, :-1]).any(0)))[:_KEPT]
        self.kept = np.hstack([self.kept, bounds])[:, ranked[fresh]]
        self._scores = scores[:, fresh]
        self._fastest = min(self._fastest, scores[1].min())

    def improve(self, random: np.random.Generator, rounds: int, patience: int) -> int:
        """Returns the effort spent, in actions simulated for each candidate."""
        failures = done = 0
        while done < rounds and failures < patience:
            before = self.score
            self.offer(_mutated(self.model, self.kept, random))
            gained = self.score < (before[0], before[1] * (1 - 1e-4))
            failures = 0 if gained else failures + 1
            done += 1
        return done * sum(len(run.actions) for run in self._estimate.runs)


def search(
    model: GroupSums, orders: list[ScheduleOrder], cuts: list[int] | None
) -> list[OrderCandidate]:
    candidates = [OrderCandidate(model, order) for order in orders]
    random = np.random.default_rng(0)
    unsettled: list[OrderCandidate] = []
    for loops, same in itertools.groupby(candidates, lambda candidate: candidate.order.loops):
        stages = loops * model.machine.ranks
        if cuts is not None:
            ways = [tuple(cuts)]
        elif math.comb(model.size - 1, stages - 1) <= _EXHAUSTIVE:
            ways = list(itertools.combinations(range(1, model.size), stages - 1))
        else:
            unsettled += (evolved := list(same))
            _evolve(model, evolved, random)
            continue
        for candidate in same:
            candidate.offer(np.array([(0, *way, model.size) for way in ways]).T)
    # Near the memory limit each order needs cuts of its own.
    effort = _EXTRA_EFFORT
    for candidate in sorted(unsettled, key=lambda candidate: candidate.score):
        if effort > 0 and candidate.may_beat(
            min(candidates, key=lambda candidate: candidate.score)
        ):
            effort -= candidate.improve(random, rounds=12, patience=3)
    return candidates


def _evolve(
    model: GroupSums, candidates: list[OrderCandidate], random: np.random.Generator
) -> None:
    """Searches for orders with the same number of stages, whose best cuts are similar. Only the
    best order of each schedule searches, and all the others try the cuts that it finds."""
    found = _seeds(model, len(candidates[0].kept) - 1)
    families: dict[str, list[OrderCandidate]] = defaultdict(list)
    for candidate in candidates:
        families[candidate.order.schedule].append(candidate)
    for _ in range(2):
        for candidate in candidates:
            candidate.offer(found)
        leaders = [
            min(family, key=lambda candidate: candidate.score) for family in families.values()
        ]
        for leader in leaders:
            leader.improve(random, rounds=8, patience=2)
        found = np.hstack([leader.kept for leader in leaders])
    for candidate in candidates:
        candidate.offer(found)
    best = min(candidates, key=lambda candidate: candidate.score)
    best.improve(random, rounds=24, patience=4)
    candidates[0].offer(best.kept)
    candidates[0].improve(random, rounds=8, patience=2)


def _seeds(model: GroupSums, stages: int) -> Array:
    """Starting points: cuts that balance time, memory or both, placed anywhere or only where little
    data is sent."""
    time = _shares(model.forward + model.backward)
    in_flight = min(model.machine.ranks, model.micro_batches)
    memory = _shares(model.resident + model.activations * in_flight)
    inner = model.sent[1:-1]
    seeds = []
    for widest in sorted(set(np.sort(inner)[[len(inner) // 8, len(inner) // 2, -1]])):
        places = np.concatenate([[0], np.flatnonzero(inner <= widest) + 1, [model.size]])
        for sums in (time[places], (time + memory)[places] / 2, memory[places]):
            seeds.append(places[_nearest(sums, np.linspace(0, 1, stages + 1))])
            seeds.append(places[_packed(sums.tolist(), stages)])
    return _legal(model, np.array(seeds).T)


def _shares(sums: Array) -> Array:
    """Running sums scaled to rise strictly from 0 to 1."""
    rising = sums + np.linspace(0, 1e-6 * sums[-1] or 1, len(sums))
    return rising / rising[-1]


def _nearest(sums: Array, targets: Array) -> Array:
    return np.rint(np.interp(targets, sums, np.arange(len(sums)))).astype(int)


def _packed(sums: list[float], stages: int) -> list[int]:
    """The bounds whose largest stage is smallest."""

    def fill(capacity: float) -> list[int]:
        bounds = [0]
        for _ in range(stages):
            bounds.append(bisect_right(sums, sums[bounds[-1]] + capacity) - 1)
        return bounds

    low, high = 0.0, 1.0
    for _ in range(16):
        capacity = (low + high) / 2
        low, high = (low, capacity) if fill(capacity)[-1] == len(sums) - 1 else (capacity, high)
    return fill(high)


def _legal(model: GroupSums, bounds: Array) -> Array:
    """The nearest bounds that leave no stage empty."""
    steps = np.arange(len(bounds))[:, None]
    spare = model.size - len(bounds) + 1
    slack = np.maximum.accumulate(np.clip(np.sort(bounds, 0) - steps, 0, spare), 0)
    slack[0], slack[-1] = 0, spare
    return slack + steps


def _mutated(model: GroupSums, kept: Array, random: np.random.Generator) -> Array:
    """New candidates, each a kept one with one or two changes."""
    stages, rows = len(kept) - 1, np.arange(len(kept))[:, None]
    time = _shares(model.forward + model.backward)

    def pick(bias: int) -> Array:
        return kept[:, (random.random(_POPULATION) ** bias * kept.shape[1]).astype(int)]

    bounds = pick(3)
    for chance in (1.0, 0.4):
        kind, size, stretch, where = random.random((4, _POPULATION))
        first, last = np.sort(random.integers(1, stages, (2, _POPULATION)), 0)
        # Moving consecutive cuts together shifts work between two stages that are not neighbours.
        run = (rows >= first) & (rows <= last)
        one = rows == random.integers(1, stages, _POPULATION)
        moved = np.where(stretch < 0.5, run, one)
        sign = np.where(where < 0.5, -1, 1)
        groups = (sign * (1 + model.size / stages) ** size).astype(int)
        changed = np.select(
            [kind < 0.35, kind < 0.65, kind < 0.8],
            [
                bounds + moved * groups,
                _nearest(time, time[bounds] + moved * sign * 0.02**size / stages),
                np.where(one, (where * model.size).astype(int), bounds),
            ],
            bounds + pick(1) - pick(1),
        )
        bounds = _legal(model, np.where(random.random(_POPULATION) < chance, changed, bounds))
    return bounds

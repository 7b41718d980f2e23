"""Prunes the candidates until each that is left earns its place."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from steplab.track.changes.detection.candidates import candidate_edges
from steplab.track.changes.detection.evidence import (
    StepEvidence,
    against_spikes,
    best_step,
    of_both,
)
from steplab.track.changes.detection.noise import (
    Floats,
    Noise,
    fitted_lines,
    noise_around,
    rough_noise,
    without_spikes,
)

REACH = 100
"""The most values on each side that bear on a step."""
_EVIDENCE = 15.0
"""What a step needs in 100 values. More values offer more places to be lucky."""
_PER_LOG_LENGTH = 3.0
_PAIR = 1.7
"""Two steps together need this many times as much as one."""
_NEWEST = 3.0
"""A run of spikes could be anywhere, but has only one chance to end the series."""
_MOST_ROUNDS = 40


def steps_in(raw: Floats) -> list[StepEvidence]:
    """Every clear step, however small: one below the minimum effect still separates two levels."""
    values = without_spikes(raw)
    edges = candidate_edges(values, rough_noise(values))
    length = math.log(len(raw) / 100)
    needed = _EVIDENCE + max(length, _PER_LOG_LENGTH * length)
    kept: list[StepEvidence] = []
    for _ in range(_MOST_ROUNDS):
        if len(edges) == 2:
            return []
        # Each false edge hid some noise, so the noise is estimated again as they go.
        fitted = fitted_lines(values, edges)
        noise = noise_around(values, fitted, edges)
        steps = _settle(values, edges, noise)
        steps = _doubt_spikes(raw, edges, steps, np.sort(raw - fitted), needed)
        steps = _doubt_pairs(values, edges, steps, noise, needed)
        kept = [step for step in steps if step.evidence >= needed]
        if len(kept) == len(steps):
            break
        dropped = _weakest(steps, needed)
        edges = [edge for number, edge in enumerate(edges) if number - 1 not in dropped]
    return kept


def sides(
    values: Floats, start: int, end: int, step: StepEvidence, reach: int
) -> tuple[Floats, Floats]:
    """The values before and after a step, with any drift taken out."""
    start, end = max(start, step.split - reach), min(end, step.split + reach)
    near = values[start:end]
    if step.slope:
        near = near - step.slope * (np.arange(start, end) - step.split)
    return near[: step.split - start], near[step.split - start :]


def _settle(values: Floats, edges: list[int], noise: Noise) -> list[StepEvidence]:
    """Moves each edge to the best place between its neighbours, and weighs it there."""
    steps = []
    for number in range(1, len(edges) - 1):
        start = max(edges[number - 1], edges[number] - REACH)
        end = min(edges[number + 1], edges[number] + REACH)
        found = best_step(values[start:end], noise)
        edges[number] = start + found.split
        steps.append(replace(found, split=edges[number]))
    return steps


def _doubt_spikes(
    raw: Floats, edges: list[int], steps: list[StepEvidence], residuals: Floats, needed: float
) -> list[StepEvidence]:
    doubted = list(steps)
    for number, step in enumerate(steps):
        if step.evidence < needed:
            continue
        start, split, end = edges[number : number + 3]
        most = against_spikes(*sides(raw, start, end, step, REACH), step.size, residuals)
        # Spikes come and go, so a level that does the same is one event that makes two steps.
        other = number + 1 if end - split <= split - start else number - 1
        if 0 <= other < len(steps) and abs(step.size + steps[other].size) < abs(step.size) / 2:
            most /= _PAIR
        elif other == len(steps):
            most += _NEWEST
        doubted[number] = replace(step, evidence=min(step.evidence, most))
    return doubted


def _doubt_pairs(
    values: Floats, edges: list[int], steps: list[StepEvidence], noise: Noise, needed: float
) -> list[StepEvidence]:
    doubted = list(steps)
    for number, (one, two) in enumerate(pairwise(steps)):
        weak, strong = sorted((one.evidence, two.evidence))
        if needed <= weak and strong < 4 * needed and two.split - one.split < REACH:
            start = max(edges[number], one.split - REACH)
            end = min(edges[number + 3], two.split + REACH)
            both = of_both(values[start:end], (one.split - start, two.split - start), noise)
            weaker = number + (two.evidence < one.evidence)
            evidence = min(doubted[weaker].evidence, both / _PAIR)
            doubted[weaker] = replace(steps[weaker], evidence=evidence)
    return doubted


def _weakest(steps: list[StepEvidence], needed: float) -> set[int]:
    """Those that fail, but never two neighbours: without the one, the other may hold."""
    dropped: set[int] = set()
    for evidence, number in sorted((step.evidence, number) for number, step in enumerate(steps)):
        if evidence < needed and not dropped & {number - 1, number + 1}:
            dropped.add(number)
    return dropped

"""Drops candidate steps until each that remains has enough evidence."""

import math
from dataclasses import replace
from itertools import pairwise

import numpy as np

from steplab.track.changes.detection.candidates import candidate_edges
from steplab.track.changes.detection.evidence import (
    StepEvidence,
    best_step,
    evidence_against_spikes,
    evidence_for_pair,
)
from steplab.track.changes.detection.noise import (
    Floats,
    Noise,
    fitted_lines,
    noise_around,
    rough_noise,
    without_spikes,
)

STEP_WINDOW = 100
"""A step is judged on at most this many values on each side."""
_EVIDENCE = 15.0
"""The evidence that a step needs in 100 values. A longer series needs more, because noise gets more
chances to look like a step."""
_PER_LOG_LENGTH = 3.0
_PAIR_FACTOR = 1.7
"""Two steps together need this many times as much as one."""
_NEWEST_BONUS = 3.0
"""Extra evidence for the last level: a run of spikes is unlikely to come exactly at the end."""
_MOST_ROUNDS = 40


def steps_in(raw: Floats) -> list[StepEvidence]:
    """Every significant step, however small. Even a tiny one separates two levels."""
    values = without_spikes(raw)
    edges = candidate_edges(values, rough_noise(values))
    length = math.log(len(raw) / 100)
    needed = _EVIDENCE + max(length, _PER_LOG_LENGTH * length)
    kept: list[StepEvidence] = []
    for _ in range(_MOST_ROUNDS):
        if len(edges) == 2:
            return []
        # A false edge hides some noise, so estimate the noise again after dropping edges.
        fitted = fitted_lines(values, edges)
        noise = noise_around(values, fitted, edges)
        steps = _refine_edges(values, edges, noise)
        steps = _discount_spikes(raw, edges, steps, np.sort(raw - fitted), needed)
        steps = _discount_pairs(values, edges, steps, noise, needed)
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


def _refine_edges(values: Floats, edges: list[int], noise: Noise) -> list[StepEvidence]:
    """Moves each edge to the best position between its neighbours, and scores it there."""
    steps = []
    for number in range(1, len(edges) - 1):
        start = max(edges[number - 1], edges[number] - STEP_WINDOW)
        end = min(edges[number + 1], edges[number] + STEP_WINDOW)
        found = best_step(values[start:end], noise)
        edges[number] = start + found.split
        steps.append(replace(found, split=edges[number]))
    return steps


def _discount_spikes(
    raw: Floats, edges: list[int], steps: list[StepEvidence], residuals: Floats, needed: float
) -> list[StepEvidence]:
    """Lowers the evidence of each step that a run of spikes could explain."""
    discounted = list(steps)
    for number, step in enumerate(steps):
        if step.evidence < needed:
            continue
        start, split, end = edges[number : number + 3]
        most = evidence_against_spikes(
            *sides(raw, start, end, step, STEP_WINDOW), step.size, residuals
        )
        # A level that comes and goes, as spikes do, is one event although it has two steps.
        other = number + 1 if end - split <= split - start else number - 1
        if 0 <= other < len(steps) and abs(step.size + steps[other].size) < abs(step.size) / 2:
            most /= _PAIR_FACTOR
        elif other == len(steps):
            most += _NEWEST_BONUS
        discounted[number] = replace(step, evidence=min(step.evidence, most))
    return discounted


def _discount_pairs(
    values: Floats, edges: list[int], steps: list[StepEvidence], noise: Noise, needed: float
) -> list[StepEvidence]:
    """Lowers the evidence of the weaker of two close steps that a smooth curve could explain."""
    discounted = list(steps)
    for number, (one, two) in enumerate(pairwise(steps)):
        weak, strong = sorted((one.evidence, two.evidence))
        if needed <= weak and strong < 4 * needed and two.split - one.split < STEP_WINDOW:
            start = max(edges[number], one.split - STEP_WINDOW)
            end = min(edges[number + 3], two.split + STEP_WINDOW)
            both = evidence_for_pair(
                values[start:end], (one.split - start, two.split - start), noise
            )
            weaker = number + (two.evidence < one.evidence)
            evidence = min(discounted[weaker].evidence, both / _PAIR_FACTOR)
            discounted[weaker] = replace(steps[weaker], evidence=evidence)
    return discounted


def _weakest(steps: list[StepEvidence], needed: float) -> set[int]:
    """The steps with too little evidence. It never returns two neighbours, because dropping one may
    give the other enough."""
    dropped: set[int] = set()
    for evidence, number in sorted((step.evidence, number) for number, step in enumerate(steps)):
        if evidence < needed and not dropped & {number - 1, number + 1}:
            dropped.add(number)
    return dropped

"""Where a played step's time went."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from steplab.predict.prediction import OperatorCost, PredictedBreakdown
from steplab.predict.step.prices import OperatorPrice
from steplab.predict.step.tape import PHASES
from steplab.predict.step.timeline import Playback


def account(
    played: Playback, items: Sequence[OperatorPrice]
) -> tuple[PredictedBreakdown, list[OperatorCost]]:
    operators = _operators(played, items)
    phases: dict[str, float] = defaultdict(float)
    kinds: dict[str, float] = defaultdict(float)
    for each in operators:
        phases[each.phase] += each.total_ms
        kinds[each.kind] += each.total_ms
    compute = sum(phases.values())
    # Each length is at least the next, but for rounding and the reach beyond what was played.
    step, without_comm, without_host = (played.lengths * 1e3).tolist()
    without_comm = min(step, max(without_comm, compute))
    without_host = min(without_comm, max(without_host, compute))
    breakdown = PredictedBreakdown(
        compute_ms=_rounded(compute),
        exposed_comm_ms=_rounded(step - without_comm),
        host_ms=_rounded(without_comm - without_host),
        bubble_ms=_rounded(without_host - compute),
        by_phase_ms={phase: _rounded(phases[phase]) for phase in PHASES if phases[phase]},
        by_kind_ms={kind: _rounded(kinds[kind]) for kind in sorted(kinds, key=lambda k: -kinds[k])},
        comm_ms=_rounded(played.comm * 1e3),
    )
    return breakdown, operators


def _operators(played: Playback, items: Sequence[OperatorPrice]) -> list[OperatorCost]:
    calls = np.concatenate([tape.calls for tape in played.tapes])
    runs = np.repeat(list(played.tapes.values()), [len(tape) for tape in played.tapes])
    keys, where = np.unique(calls["operator"] * len(PHASES) + calls["phase"], return_inverse=True)
    counts, totals = (np.bincount(where, weights) for weights in (runs, runs * calls["seconds"]))
    rows = []
    for key, count, total in zip(keys.tolist(), counts.tolist(), totals.tolist(), strict=True):
        item, phase = items[key // len(PHASES)], PHASES[key % len(PHASES)]
        if total > 0:
            row = OperatorCost(
                name=item.name,
                kind=item.kind,
                phase=phase,
                shapes=item.shapes,
                dtype=item.dtype,
                calls=round(count, 3),
                each_us=round(total / count * 1e6, 3),
                total_ms=round(total * 1e3, 9),
                source=item.source,
                fallback=item.source == "fallback",
            )
            rows.append(row)
    return sorted(rows, key=lambda row: -row.total_ms)


def _rounded(ms: float) -> float:
    return max(0.0, round(ms, 6))

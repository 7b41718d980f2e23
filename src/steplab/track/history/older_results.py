"""Makes older results comparable with newer ones, whose step time is defined differently.

An older result's step time is a plain median. A newer one also includes periodic costs, such as
work on every tenth step, and stores the plain median too. Older results are scaled by the ratio of
those two figures, so that upgrading steplab does not look like a slowdown.
"""

import statistics
from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from steplab.bench import BenchResult
from steplab.core.result import Range, Result
from steplab.store.store import Store
from steplab.track.nightly.result import NightlyResult

Timed = BenchResult | NightlyResult
_LINKING_NIGHTS = 3
_PERIODS_TO_MISS_NONE = 4
"""With this many periods of samples, from several processes, a periodic cost must have shown."""
_HAS_BOTH = (
    "SELECT coalesce(json_extract(document, '$.median_step_ms'), "
    "json_extract(document, '$.bench.median_step_ms')) FROM results "
    "WHERE run = ? AND status = 'ok' AND json_valid(document) LIMIT 1"
)


def rescale_older_nights(
    store: Store,
    runs: Sequence[tuple[int, str]],
    position: NDArray[np.int64],
    figures: Mapping[str, NDArray[np.float64]],
) -> None:
    """Scales the arrays in `figures` in place. `runs` has each night's number and id."""
    has_both = np.array([any(row[0] for row in store.database.rows(_HAS_BOTH, n)) for n, _ in runs])
    for case, timed in enumerate(figures["step_ms"] > 0):
        old, new = np.flatnonzero(timed & ~has_both), np.flatnonzero(timed & has_both)
        if not len(old) or not len(new):
            continue
        last, *firsts = (
            store.result(runs[night][1], int(position[case, night]))
            for night in (old[-1], *new[:_LINKING_NIGHTS])
        )
        time, speedup = zip(*(_scales(last, each) for each in firsts), strict=True)
        figures["step_ms"][case, old] *= statistics.median(time)
        for name in ("speedup", "speedup_low", "speedup_high"):
            figures[name][case, old] *= statistics.median(speedup)


def linked(result: Timed, other: Timed) -> Timed:
    """`result` scaled to the newer definition, if only `other` already uses it."""
    time, speedup = _scales(result, other)
    return replace(
        result,
        step_ms=result.step_ms and result.step_ms * time,
        step_ci_ms=_times(result.step_ci_ms, time),
        speedup=result.speedup and result.speedup * speedup,
        speedup_ci=_times(result.speedup_ci, speedup),
    )


def _times(ends: Range | None, factor: float) -> Range | None:
    return ends and (ends[0] * factor, ends[1] * factor)


def _scales(earlier: Result, later: Result) -> tuple[float, float]:
    """The factors for the earlier result's step time and speed-up."""
    old, new = _bench(earlier), _bench(later)
    if not (new and new.step_ms and new.median_step_ms) or (old and old.median_step_ms):
        return 1.0, 1.0
    time = new.step_ms / new.median_step_ms
    if old and _lacked_the_cost(old, new.periods, time):
        return 1.0, 1.0
    return time, new.speedup / new.median_speedup if new.speedup and new.median_speedup else 1.0


def _lacked_the_cost(old: BenchResult, periods: list[int], scale: float) -> bool:
    """Whether the older samples show no periodic cost. The cost is then new, and a real change."""
    samples = old.step_samples_ms
    if not (periods and old.step_ms) or len(samples) < _PERIODS_TO_MISS_NONE * max(periods):
        return False
    return abs(statistics.fmean(samples) / old.step_ms - 1) < abs(scale - 1) / 4


def _bench(result: Result) -> BenchResult | None:
    found = result.bench if isinstance(result, NightlyResult) else result
    return found if isinstance(found, BenchResult) else None

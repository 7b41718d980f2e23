"""The figures of a night's cases, as columns."""

from collections.abc import Iterator, Sequence
from functools import partial

from steplab.bench import speedup_cell
from steplab.track.nightly.result import NightlyResult
from steplab.ui.layout import Column, column_of
from steplab.ui.numbers import duration, memory, milliseconds, share, times


def columns(results: Sequence[NightlyResult]) -> list[Column]:
    column = partial(column_of, results)
    return [
        column("step", "step_ms", milliseconds),
        Column("speed-up", [speedup_cell(r.speedup, r.speedup_ci) for r in results]),
        column("memory", "peak_memory_mb", memory),
        column("ratio", "memory_ratio", times),
        column("compiling", "compile_s", duration),
        column("graphs", "graphs", str),
        column("breaks", "graph_breaks", str),
        column("captured", "captured", share),
    ]


def legend(results: Sequence[NightlyResult]) -> Iterator[str]:
    if any(result.speedup or result.memory_ratio for result in results):
        yield "The speed-up and the memory ratio are eager's figure over the case's."

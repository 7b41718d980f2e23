"""The terminal table's columns for the results of a night."""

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
        yield "speed-up and ratio: eager's time and memory divided by the case's; higher is better."

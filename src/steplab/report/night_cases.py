"""The figures of a night's cases, as columns."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from steplab.report.layout import Column
from steplab.report.numbers import duration, memory
from steplab.spec.nightly import NightlyResult


def columns(results: Sequence[NightlyResult]) -> list[Column]:
    def column(title: str, field: str, write: Callable[[Any], str]) -> Column:
        values = [getattr(result, field) for result in results]
        return Column(title, ["" if value is None else write(value) for value in values])

    return [
        column("step", "step_ms", lambda ms: duration(ms / 1000)),
        Column("speed-up", [_speedup(result) for result in results]),
        column("memory", "peak_memory_mb", memory),
        column("ratio", "memory_ratio", "{:.2f}×".format),
        column("compiling", "compile_s", duration),
        column("graphs", "graphs", str),
        column("breaks", "graph_breaks", str),
        column("captured", "captured", "{:.0%}".format),
    ]


def legend(results: Sequence[NightlyResult]) -> Iterator[str]:
    if any(result.speedup or result.memory_ratio for result in results):
        yield "The speed-up and the memory ratio are eager's figure over the case's."


def _speedup(result: NightlyResult) -> str:
    if result.speedup is None:
        return ""
    interval = " ({:.2f}–{:.2f})".format(*result.speedup_ci) if result.speedup_ci else ""
    return f"{result.speedup:.2f}×{interval}"

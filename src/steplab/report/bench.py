"""The figures of `bench`, as columns."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from steplab.report.layout import Column
from steplab.report.numbers import duration, figure, magnitude, memory
from steplab.spec.results import BenchResult


def columns(results: Sequence[BenchResult]) -> list[Column]:
    def column(title: str, field: str, write: Callable[[Any], str]) -> Column:
        values = [getattr(result, field) for result in results]
        return Column(title, ["" if value is None else write(value) for value in values])

    return [
        Column("step", [_step(result) for result in results]),
        Column("speed-up", [_speedup(result) for result in results]),
        column("samples/s", "samples_per_s", figure),
        column("scaling", "scaling_efficiency", "{:.0%}".format),
        column("data wait", "data_wait_ms", lambda ms: duration(ms / 1000)),
        column("memory", "peak_memory_mb", memory),
        column("tokens/s", "tokens_per_s", figure),
        column("FLOP/s", "flops_per_s", magnitude),
        column("of peak", "utilisation", "{:.1%}".format),
        column("warm-up", "warmup_s", duration),
        column("compiling", "compile_s", duration),
        column("baseline", "baseline", _step),
    ]


def legend(results: Sequence[BenchResult]) -> Iterator[str]:
    if any(result.data_wait_ms is not None for result in results):
        yield "The step includes the data wait."
    if any(r.scaling_efficiency is not None and r.setup.device == "cpu" for r in results):
        yield "On a CPU the replicas share the cores; --threads 1 gives each the same share."
    for number, result in enumerate(results, 1):
        if result.speedup and result.speedup_ci:
            label = f"#{number} is" if len(results) > 1 else "It is"
            yield f"{label} {_verdict(result.speedup, *result.speedup_ci)} its baseline."


def _step(result: BenchResult) -> str:
    if result.step_ms is None:
        return ""
    time = "~" * result.composed + duration(result.step_ms / 1000)
    if result.step_ci_ms is None or len(result.step_samples_ms) == 1:
        return time
    reach = max(abs(end - result.step_ms) for end in result.step_ci_ms) / result.step_ms
    return f"{time} ±{reach:.1%}" if reach < 0.0995 else f"{time}  ±{reach:.0%}"


def _speedup(result: BenchResult) -> str:
    if result.speedup is None:
        return ""
    if result.speedup_ci is None:  # imported
        return f"{result.speedup:.2f}×"
    return "{:.2f}× ({:.2f}–{:.2f})".format(result.speedup, *result.speedup_ci)


def _verdict(speedup: float, low: float, high: float) -> str:
    if round(low, 2) > 1:
        return f"{speedup:.2f}× faster than"
    if round(high, 2) < 1:
        return f"{1 / speedup:.2f}× slower than"
    return "not measurably different from"

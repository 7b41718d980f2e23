"""The summaries and warnings of a night, for the terminal."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.text import Text

from steplab.track.history.summaries import ModelWarning, NightSummary
from steplab.ui.layout import Column, end_of, paragraph, table
from steplab.ui.numbers import duration, times


def summary_lines(summaries: Sequence[NightSummary], width: int) -> Iterator[Text]:
    def column(title: str, write: Callable[[Any], str], left: bool = False) -> Column:
        return Column(title, [write(summary) for summary in summaries], left)

    labels = [
        column("suite", lambda s: f"{s.suite} {s.variant}".strip(), left=True),
        column("backend", lambda s: end_of(s.backend), left=True),
        column("precision", lambda s: s.precision, left=True),
    ]
    columns = [
        column("passed", lambda s: f"{s.passed}/{s.cases}"),
        column("speed-up", _speedup),
        column("trend", _trend),
        column("compiling", lambda s: duration(s.compile_s) if s.compile_s else ""),
        column("memory ratio", lambda s: times(s.memory_ratio) if s.memory_ratio else ""),
    ]
    return table(labels, columns, width) if summaries else iter(())


def _speedup(summary: NightSummary) -> str:
    if summary.speedup is None:
        return ""
    return f"{times(summary.speedup, summary.speedup_ci)} n={summary.speedup_count}"


def _trend(summary: NightSummary) -> str:
    trend = summary.trend
    return f"{trend.speedup - 1:+.1%} n={trend.speedup_count}" if trend and trend.speedup else ""


def warning_lines(warnings: Sequence[ModelWarning], width: int) -> Iterator[Text]:
    for each in warnings:
        if each.kind != "status":  # failures are printed with the changes
            yield paragraph(
                f"{'new ' * each.new}warning: {each.label} {each.text}", width, "yellow"
            )

"""Nights, their summaries and their changes for the terminal."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from rich.text import Text

from steplab.history.summaries import Caution, Summary
from steplab.report.layout import Column, paragraph, table
from steplab.report.numbers import duration, memory, plural
from steplab.spec.changes import Change, Explanation
from steplab.trace.analysis.wording import IDLE_NAMES

_LEVELS: dict[str, Callable[[float], str]] = {
    "time": lambda ms: duration(ms / 1000),
    "speedup": "{:.2f}×".format,
    "memory": memory,
    "compile": duration,
}
_MOST_COMMITS = 5


def summary_lines(summaries: Sequence[Summary], width: int) -> Iterator[Text]:
    def column(title: str, write: Callable[[Any], str], left: bool = False) -> Column:
        return Column(title, [write(summary) for summary in summaries], left)

    labels = [
        column("suite", lambda s: f"{s.suite} {s.variant}".strip(), left=True),
        column("backend", lambda s: s.backend[-28:], left=True),
        column("precision", lambda s: s.precision, left=True),
    ]
    columns = [
        column("passed", lambda s: f"{s.passed}/{s.cases}"),
        column("speed-up", _speedup),
        column("trend", _trend),
        column("compiling", lambda s: duration(s.compile_s) if s.compile_s else ""),
        column("memory ratio", lambda s: f"{s.memory_ratio:.2f}×" if s.memory_ratio else ""),
    ]
    return table(labels, columns, width) if summaries else iter(())


def _speedup(summary: Summary) -> str:
    if summary.speedup is None:
        return ""
    interval = " ({:.2f}–{:.2f})".format(*summary.speedup_ci) if summary.speedup_ci else ""
    return f"{summary.speedup:.2f}×{interval} n={summary.speedup_count}"


def _trend(summary: Summary) -> str:
    trend = summary.trend
    return f"{trend.speedup - 1:+.1%} n={trend.speedup_count}" if trend and trend.speedup else ""


def warning_lines(warnings: Sequence[Caution], width: int) -> Iterator[Text]:
    for each in warnings:
        if each.kind != "status":  # the changes say those
            yield paragraph(
                f"{'new ' * each.new}warning: {each.label} {each.text}", width, "yellow"
            )


def change_lines(changes: Sequence[Change], width: int) -> Iterator[Text]:
    for change in changes:
        style = "red" if change.failing else "green" if not change.explanation else ""
        yield paragraph(
            f"{change.id}  {change.kind}  {change.series}: {_what(change)}", width, style
        )
        details = [change.reason] if change.reason else []
        if change.acknowledged:
            details.append(f"acknowledged: {change.acknowledged.note}")
        elif change.open and change.explanation:
            details += _why(change.explanation)
        yield from (paragraph(f"  {text}", width) for text in details)
    if failing := [change for change in changes if change.failing]:
        accept = f"steplab changes --acknowledge {failing[0].id} --note WHY"
        yield paragraph(f"To stop one from failing the job: {accept}", width, "dim")


def _what(change: Change) -> str:
    text = change.text
    if change.before is not None and change.after is not None:
        write = _LEVELS[change.metric]
        text += f" ({write(change.before)} to {write(change.after)})"
        if change.ratio and abs(change.after / change.before / change.ratio - 1) > 0.03:
            text += ", net of the machine's speed and drift"
    is_over = change.kind in ("regression", "fails") and not change.open
    return f"{text}, from {change.time[:10]}{', now over' * is_over}"


def _why(explanation: Explanation) -> Iterator[str]:
    old, new = explanation.commit_before, explanation.commit_after
    if old and new and old != new:
        count = f" ({plural(explanation.commit_count, 'commit')})" * bool(explanation.commits)
        yield f"commits {old[:8]}..{new[:8]}{count}"
    yield from (f"  {each.id[:8]} {each.subject}" for each in explanation.commits[:_MOST_COMMITS])
    for name, (before, after) in (explanation.versions | explanation.flags).items():
        yield f"{name}: {before or 'none'} to {after or 'none'}"
    for each in explanation.operators:
        name = IDLE_NAMES.get(each.name, each.name) if each.kind == "idle" else each.name
        then = duration(each.before_us / 1e6) if each.before_us else "nothing"
        yield f"grew: {name}, from {then} to {duration(each.after_us / 1e6)}"
    yield from explanation.notes

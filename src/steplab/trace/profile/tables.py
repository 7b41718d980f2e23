"""The figures of `profile`, as columns, and each case's findings below them."""

import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from steplab.trace.profile.result import ProfileResult
from steplab.trace.views import terminal
from steplab.ui.html.table import DisplayColumn
from steplab.ui.layout import Column, paragraph, printable
from steplab.ui.numbers import milliseconds
from steplab.ui.runs import command_on

_ROWS = 10
_FINDINGS_PER_CASE = 2
_MAX_COMMANDS = 8


def fields(results: Sequence[ProfileResult]) -> list[DisplayColumn]:
    def time(title: str, field: str) -> DisplayColumn:
        values = [getattr(result, field) or None for result in results]
        return DisplayColumn(title, values, milliseconds)

    return [
        time("step", "step_ms"),
        time("profiled", "profiled_step_ms"),
        DisplayColumn(
            "overhead", [result.profiler_overhead for result in results], "{:+.0%}".format
        ),
        time("compute", "compute_ms"),
        time("exposed comm", "exposed_comm_ms"),
        time("idle", "idle_ms"),
    ]


def columns(results: Sequence[ProfileResult]) -> list[Column]:
    return [Column(field.title, field.cells) for field in fields(results)]


def legend(results: Sequence[ProfileResult]) -> Iterator[str]:
    if any(result.analysis for result in results):
        yield (
            "Step is the median step time without the profiler, and profiled is the median with "
            "it. All other times are means over the profiled steps."
        )


def analyses(results: Sequence[ProfileResult], width: int) -> Iterator[Text]:
    """The full analysis of a single case, or the first findings of each of several cases."""
    for number, result in enumerate(results, 1):
        if result.analysis is None:
            continue
        yield Text()
        if len(results) == 1:
            yield from terminal.lines(result.analysis, width, _ROWS)
        else:
            yield paragraph(f"#{number} {result.workload}", width)
            yield from terminal.findings(result.analysis.findings[:_FINDINGS_PER_CASE], width)


def next_commands(results: Sequence[ProfileResult], store: Path) -> Iterator[Text]:
    """The command that shows each case's full analysis. It is not wrapped, so it can be copied."""
    folders = [(n, r.trace_folder) for n, r in enumerate(results, 1) if r.trace_folder]
    for number, folder in folders[:_MAX_COMMANDS]:
        label = f"#{number} in full" if len(results) > 1 else "In full"
        path = shlex.quote(str(store.expanduser() / folder))
        if (analysis := results[number - 1].analysis) and analysis.comm_pattern:
            path += f" --comm-pattern={shlex.quote(analysis.comm_pattern)}"
        yield Text(printable(f"{label}: steplab trace {path}"))
    if len(folders) > _MAX_COMMANDS:
        yield Text(printable(f"For another case: {command_on(store, 'runs latest --case N')}"))

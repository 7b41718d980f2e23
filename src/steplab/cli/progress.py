"""Says on standard error how a run is going: a bar on a terminal, else a line for each case."""

import math
import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, Self

import click

from steplab.flows.command import Observer
from steplab.flows.tasks import Task
from steplab.report.layout import printable
from steplab.spec.results import Result

if TYPE_CHECKING:
    from rich.progress import Progress as Bar


class Progress(Observer):
    def __init__(self) -> None:
        self.run: str | None = None
        self._bar: Bar | None = None
        self._total = self._done = self._ran = 0
        self._start = time.monotonic()
        self._starts: dict[str, float] = {}

    def __enter__(self) -> Self:
        if sys.stderr.isatty():
            self._bar = _bar()
            self._bar.start()
            self._row = self._bar.add_task("loading torch", total=None, left="")
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()

    def notice(self, text: str) -> None:
        if self._bar:
            self._bar.console.print(printable(text), markup=False, highlight=False)
        else:
            click.echo(printable(text), err=True)

    def began(self, run: str, tasks: list[Task]) -> None:
        self.run, self._total, self._start = run, len(tasks), time.monotonic()
        if self._bar:
            self._bar.update(self._row, description="waiting", total=self._total)

    def started(self, task: Task) -> None:
        self._starts[task.key] = time.monotonic()
        if self._bar:
            name = printable(task.case.workload)[-28:]
            self._bar.update(
                self._row,
                description=name,
                total=self._total,
                completed=self._done,
                left=self._left(),
            )

    def finished(self, task: Task, result: Result) -> None:
        self._done += 1
        self._ran += result.status != "skipped"
        took = time.monotonic() - self._starts.pop(task.key, math.inf)
        if self._bar:
            self._bar.update(self._row, completed=self._done, left=self._left())
        if not self._bar or result.status not in ("ok", "skipped"):
            line = f"[{self._done}/{self._total}] {result.workload}: {result.status}"
            line += f" in {took:.1f} s" if took >= 0.05 else ""
            self.notice(", ".join(filter(None, (line, self._left()))))

    def _left(self) -> str:
        if not self._ran or self._done == self._total:
            return ""
        seconds = (time.monotonic() - self._start) / self._ran * (self._total - self._done)
        return f"about {timedelta(seconds=round(seconds))} left"


def _bar() -> "Bar":
    from rich import progress  # slow to import, and needed only on a terminal
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.fields[left]}"),
        console=Console(stderr=True),
        refresh_per_second=1,  # drawing takes a core from the step that is being timed
        transient=True,
    )

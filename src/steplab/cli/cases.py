"""What every case command does with its flags: run, print, and give the exit status."""

from collections import Counter
from dataclasses import replace
from typing import Any

import click
from rich.text import Text

from steplab.cli import output
from steplab.cli.allocation import lead_or_serve
from steplab.cli.flags import read_request
from steplab.cli.progress import Progress
from steplab.flows.command import Command
from steplab.flows.sites.here import Detached
from steplab.flows.sweep import Outcome, run_sweep
from steplab.report import cases
from steplab.report.layout import paragraph
from steplab.report.numbers import plural
from steplab.report.runs import tally
from steplab.spec.results import succeeded


def run_cases(command: Command, flags: dict[str, Any]) -> int:
    outcome = run(command, flags)
    print_outcome(outcome, flags)
    return 0 if flags["dry_run"] or succeeded(outcome.results) else 1


def run(command: Command, flags: dict[str, Any]) -> Outcome:
    request = read_request(flags)
    if "launcher" not in request.controls:
        request = replace(request, allocation=lead_or_serve(alone=bool(command.aim)))
    with Progress() as progress:
        try:
            return run_sweep(command, request, progress)
        except Detached as detached:
            raise leave(detached, flags) from None
        except KeyboardInterrupt:
            if progress.run:
                progress.notice(f"run {progress.run} keeps its results; --resume runs the rest")
            raise


def leave(detached: Detached, flags: dict[str, Any]) -> Exception:
    """Says how to come back. Returns the exception that ends the command."""
    if flags["as_json"]:
        output.print_json({"run": detached.run, "results": [], "pending": detached.pending})
    else:
        left = plural(detached.pending, "case")
        click.echo(f"Run {detached.run} has {left} pending. To attach, repeat this with --resume.")
    return click.exceptions.Exit(0)


def print_outcome(outcome: Outcome, flags: dict[str, Any], **more: object) -> None:
    """`more` goes into the JSON document."""
    if flags["as_json"]:
        output.print_json({"run": outcome.run, "results": outcome.results, **more})
    else:
        width = output.width()
        footer = paragraph(_footer(outcome, flags["store"]), width)
        output.print_lines([*cases.lines(outcome.results, width), Text(), footer])


def _footer(outcome: Outcome, store: object) -> str:
    counts = tally(Counter(result.status for result in outcome.results))
    if outcome.run is None:
        return counts
    footer = f"{counts}. Stored in {store} as run {outcome.run}."
    if any(result.detail for result in outcome.results):
        footer += "\nFor a case's traceback and log: steplab runs latest --case N"
    return footer

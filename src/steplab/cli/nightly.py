"""`steplab nightly`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import click
from rich.text import Text

from steplab.cli import output
from steplab.cli.cases import leave
from steplab.cli.flags import CaseCommand, flag, read_request
from steplab.cli.progress import Progress
from steplab.flows.nightly.command import run_night
from steplab.flows.nightly.outcome import NightOutcome
from steplab.flows.sites.here import Detached
from steplab.report import cases, nightly
from steplab.report.layout import paragraph, printable
from steplab.report.runs import tally
from steplab.spec.errors import InputError
from steplab.spec.keys import at, keys_of, read_key
from steplab.spec.nightly import NightOptions


def _options() -> Iterator[click.Option]:
    for name, key in keys_of(NightOptions).items():
        if key.is_switch:
            yield click.Option([f"{flag(name)}/--no-{name}"], default=None, help=key.help)
        else:
            yield click.Option([flag(name)], metavar=key.metavar, help=key.help)


class _Command(CaseCommand):
    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return ["[OPTIONS]", "SWEEP"]


@click.command("nightly", cls=_Command, params=list(_options()))
def command(**flags: Any) -> int:
    """Check, time and profile each case of a sweep, find what changed, and write the report.

    SWEEP is a TOML file or a bundled sweep; flags override it. The status is 1 while a case fails
    or a regression stands, unless it was acknowledged with `steplab changes --acknowledge`.

    \b
      steplab nightly nightly-quick
      steplab nightly nightly --build 'git pull --ff-only && make' --keep-traces 14
      steplab nightly nightly --coverage --suite timm
    """
    named = [*flags["workloads"], *filter(None, [flags["sweep"]])]
    if len(named) != 1:
        raise InputError("name one sweep: a TOML file, nightly or nightly-quick")
    request, given = read_request(flags | {"workloads": (), "sweep": named[0]}), {}
    for name in keys_of(NightOptions):
        if flags[name] is not None:
            with at(flag(name)):
                given[name] = read_key(NightOptions, name, flags[name])
    with Progress() as progress:
        try:
            outcome = run_night(request, given, progress)
        except Detached as detached:
            raise leave(detached, flags) from None
        except KeyboardInterrupt:
            if progress.run:
                progress.notice(f"night {progress.run} keeps its results; --resume runs the rest")
            raise
    if flags["as_json"]:
        output.print_json(outcome)
    else:
        output.print_lines(_lines(outcome, flags["store"], output.width()))
    return 0 if outcome else 1


def _lines(outcome: NightOutcome, store: object, width: int) -> Iterator[Text]:
    build = outcome.build
    failure = build.failure if build else None
    sections = [
        [Text(printable(build.output))] if build and failure and build.output else [],
        cases.lines(outcome.results, width),
        nightly.summary_lines(outcome.summaries, width),
        nightly.warning_lines(outcome.warnings, width),
        nightly.change_lines(outcome.changes, width),
    ]
    for section in map(list, sections):
        yield from [*section, Text()] if section else ()
    footer = failure or tally(Counter(result.status for result in outcome.results))
    if outcome.run:
        footer += f". The night {'passed' if outcome else 'failed'}."
        footer += f" Stored in {store} as run {outcome.run}."
    yield paragraph(footer, width)
    if outcome.report:
        yield Text(printable(f"Report: {outcome.report}"))

"""`steplab bisect`."""

import signal
from pathlib import Path
from typing import Any

import click

from steplab.cli import output
from steplab.cli.flags import CaseCommand, read_request
from steplab.cli.options import min_effect_option, read_by
from steplab.cli.progress import Progress
from steplab.core import values
from steplab.track.bisect import tables as report
from steplab.track.bisect.command import bisect
from steplab.track.bisect.result import SYMPTOMS
from steplab.track.bisect.target import BisectOptions

_PATH = click.Path(path_type=Path)


@click.command("bisect", cls=CaseCommand, without=("part", "fast", "dry_run", "resume"))
@click.option("--good", metavar="COMMIT", help="A commit at which the case was fine.")
@click.option("--bad", metavar="COMMIT", help="A later one at which it is not (default HEAD).")
@click.option(
    "--for",
    "symptom",
    type=click.Choice(SYMPTOMS),
    help="What to look for (default: whatever the bad commit shows).",
)
@click.option("--repo", "repository", type=_PATH, metavar="DIR", help="Default: this folder's.")
@click.option("--build", metavar="COMMAND", help="A shell command that builds a fresh checkout.")
@click.option(
    "--build-timeout",
    default="3600",
    callback=read_by(values.positive),
    metavar="SECONDS",
    help="Default 3600.",
)
@click.option(
    "--carry",
    multiple=True,
    type=_PATH,
    help="Give every commit this file or folder of the work tree, such as data; repeatable.",
)
@min_effect_option
def command(build_timeout: float, min_effect: float, carry: tuple[Path, ...], **flags: Any) -> int:
    """Find the commit that made a case slow, wrong or fail.

    It takes one case as `bench` does, or the id of a regression from `steplab changes`. Commits
    are tested in scratch clones, so the work tree stays as it is.

    \b
      steplab bisect model.py:workload --good v1.2
      steplab bisect resnet18 --compile backend.py:fast --good HEAD~40 --build 'make'
      steplab bisect 3fa9c2d1
    """
    if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # not under nohup
        signal.signal(signal.SIGHUP, signal.default_int_handler)  # so that it cleans up
    own = {name: flags.pop(name) for name in ("good", "bad", "symptom", "repository", "build")}
    options = BisectOptions(
        **own, build_timeout=build_timeout, carry=list(carry), min_effect=min_effect
    )
    with Progress(bar=False) as progress:
        result = bisect(read_request(flags), options, progress)
    if flags["as_json"]:
        output.print_json(result)
    else:
        output.print_lines(report.lines(result, output.width()))
    return 0 if result else 1

"""`steplab bisect`."""

import signal
from pathlib import Path
from typing import Any

import click

from steplab.cli import output
from steplab.cli.flags import CaseCommand, read_request
from steplab.flows.bisect.command import bisect
from steplab.flows.bisect.question import Options
from steplab.flows.command import Observer
from steplab.report import bisect as report
from steplab.spec import values
from steplab.spec.bisection import SYMPTOMS
from steplab.spec.keys import at

_OF_MANY = dict.fromkeys(("part", "fast", "dry_run", "resume"))
_PATH = click.Path(path_type=Path)


class _BisectCommand(CaseCommand):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params = [each for each in self.params if each.name not in _OF_MANY]


class _Notices(Observer):
    def notice(self, text: str) -> None:
        output.notice(text)

    doing = notice


@click.command("bisect", cls=_BisectCommand)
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
@click.option("--build-timeout", default="3600", metavar="SECONDS", help="Default 3600.")
@click.option(
    "--carry",
    multiple=True,
    type=_PATH,
    help="Give every commit this file or folder of the work tree, such as data; repeatable.",
)
@click.option("--min-effect", default="1%", metavar="SHARE", help="The least slowdown (1%).")
def command(build_timeout: str, min_effect: str, carry: tuple[Path, ...], **flags: Any) -> int:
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
    with at("--build-timeout"):
        timeout = values.positive(build_timeout)
    with at("--min-effect"):
        least = values.share(min_effect)
    own = {name: flags.pop(name) for name in ("good", "bad", "symptom", "repository", "build")}
    options = Options(**own, build_timeout=timeout, carry=list(carry), min_effect=least)
    result = bisect(read_request(_OF_MANY | flags), options, _Notices())
    if flags["as_json"]:
        output.print_json(result)
    else:
        output.print_lines(report.lines(result, output.width()))
    return 0 if result else 1

"""`steplab plan`."""

from typing import Any

import click
from rich.text import Text

from steplab.cli import output
from steplab.cli.flags import CaseCommand, read_request
from steplab.cli.predict import hardware_option
from steplab.flows.command import Observer
from steplab.flows.plan.command import plan
from steplab.report import plan as report
from steplab.report.layout import paragraph
from steplab.spec import values
from steplab.spec.errors import InputError
from steplab.spec.keys import at
from steplab.spec.selection import SELECTION_KEYS

_OF_SWEEPS = dict.fromkeys(("sweep", "part", "policy", "fast", "dry_run", "resume"))
_OF_SWEEPS |= dict.fromkeys(SELECTION_KEYS)


class _PlanCommand(CaseCommand):
    """It takes one workload, so none of the flags that choose many."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.params = [each for each in self.params if each.name not in _OF_SWEEPS]


class _Notices(Observer):
    def notice(self, text: str) -> None:
        output.notice(text)

    doing = notice


@click.command("plan", cls=_PlanCommand)
@click.option("--devices", metavar="N", help="How many to use: dp × pp. Required.")
@hardware_option
@click.option("--confirm", metavar="K", help="Check and time the first K here, and rank them anew.")
def command(devices: str | None, confirm: str | None, **flags: Any) -> int:
    """Find the fastest setup for a global batch on so many devices.

    It searches batch, accum, dp, shard, pp, schedule and sharder, and recompute where memory is
    short. A setup flag holds its key fixed, and a comma list is searched.

    \b
      steplab plan hf_GPT2 --hardware h100-sxm --devices 64 --global-batch 512
      steplab plan model.py:workload --devices 2 --global-batch 32 --confirm 3
    """
    if devices is None:
        raise InputError("plan needs --devices: plan resnet18 --devices 8 --global-batch 256")
    with at("--devices"):
        count = values.whole(1)(devices)
    with at("--confirm"):
        confirmed = values.whole(0)(confirm or 0)
    ranking = plan(read_request(_OF_SWEEPS | flags), count, confirmed, _Notices())
    if flags["as_json"]:
        output.print_json(ranking.to_dict())
    else:
        width = output.width()
        footer = paragraph(f"Stored in {flags['store']} as run {ranking.run}.", width)
        output.print_lines([*report.lines(ranking, width), Text(), footer])
    return 0 if ranking else 1

"""`steplab plan`."""

from typing import Any

import click
from rich.text import Text

from steplab.cli import output
from steplab.cli.flags import CaseCommand, read_request
from steplab.cli.options import read_by
from steplab.cli.predict import hardware_option
from steplab.cli.progress import Progress
from steplab.core import values
from steplab.core.errors import InputError
from steplab.predict.plan import tables as report
from steplab.predict.plan.command import plan
from steplab.run.cases.selection_keys import SELECTION_KEYS
from steplab.ui.layout import paragraph
from steplab.ui.runs import stored_as

_SWEEP_FLAGS = ("sweep", "part", "policy", "fast", "dry_run", "resume", *SELECTION_KEYS)


@click.command("plan", cls=CaseCommand, without=_SWEEP_FLAGS)
@click.option(
    "--devices",
    callback=read_by(values.whole(1)),
    metavar="N",
    help="The number of devices to use, which is dp × pp. Required.",
)
@hardware_option
@click.option(
    "--confirm",
    callback=read_by(values.whole(0)),
    metavar="K",
    help="Check and time the best K setups on this machine, and rank them by the measured times.",
)
def command(devices: int | None, confirm: int | None, **flags: Any) -> int:
    """Find the fastest setup for a global batch on N devices.

    It searches over batch, accum, dp, shard, pp, schedule and sharder, and tries recompute if
    memory is short. Give a setup flag one value to fix it, or a comma list to search only those
    values.

    \b
      steplab plan hf_GPT2 --hardware h100-sxm --devices 64 --global-batch 512
      steplab plan model.py:workload --devices 2 --global-batch 32 --confirm 3
    """
    if devices is None:
        raise InputError(
            "plan needs --devices, as in: steplab plan resnet18 --devices 8 --global-batch 256"
        )
    with Progress(bar=False) as progress:
        ranking = plan(read_request(flags), devices, confirm or 0, progress)
    if flags["as_json"]:
        output.print_json(ranking.to_dict())
    else:
        width = output.width()
        footer = paragraph(stored_as(flags["store"], ranking.run), width)
        output.print_lines([*report.lines(ranking, width), Text(), footer])
    return 0 if ranking else 1

"""`steplab predict`."""

from typing import Any

import click

from steplab.cli import output
from steplab.cli.cases import exit_status, print_outcome, run
from steplab.cli.flags import CaseCommand
from steplab.predict import validation_tables
from steplab.predict.command import predict_command
from steplab.predict.result import PredictResult
from steplab.sim.hardware.files import builtin_names

hardware_option = click.option(
    "--hardware",
    multiple=True,
    metavar="NAME|FILE",
    help="The hardware to predict for: a profile from `steplab calibrate`, a GPU datasheet in "
    f"TOML, or one of: {', '.join(builtin_names())}. Default: this machine.",
)


@click.command("predict", cls=CaseCommand)
@hardware_option
def command(**flags: Any) -> int:
    """Predict a training step's time and memory, without running it.

    {workloads}

    \b
      steplab predict hf_GPT2 --hardware h100-sxm --precision amp-bf16 --dp 8,64
      steplab predict model.py:workload --hardware a100-sxm-80,h200 --pp 4 --accum 16
      steplab predict resnet18 --explain
      steplab predict --sweep perf-model-quick --validate
    """
    outcome = run(predict_command(output.notice), flags)
    errors = validation_tables.summarise(
        [r for r in outcome.results if isinstance(r, PredictResult)]
    )
    print_outcome(outcome, flags, **({"errors": errors} if errors else {}))
    return exit_status(outcome, flags)

"""`steplab doctor`."""

import click

from steplab.cli import output
from steplab.cli.allocation import lead_or_serve
from steplab.cli.options import read_by
from steplab.core import values
from steplab.run.doctor import tables as report
from steplab.run.doctor.command import diagnose
from steplab.run.processes.multi_node import lead


@click.command("doctor")
@click.option(
    "--timeout",
    default="60",
    callback=read_by(values.positive),
    metavar="SECONDS",
    help="Give up on ranks that have not met after this long (default 60).",
)
@output.json_option
def command(timeout: float, as_json: bool) -> int:
    """Say what this machine offers, what will make timings noisy, and whether ranks can meet.

    Under torchrun or srun it examines every machine of the allocation, and the links between them.
    """
    with lead(lead_or_serve()) as launcher:
        diagnosis = diagnose(launcher, timeout)
    if as_json:
        output.print_json(diagnosis)
    else:
        output.print_lines(report.lines(diagnosis, output.width()))
    return 0 if diagnosis.ok else 1

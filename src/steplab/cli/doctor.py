"""`steplab doctor`."""

from collections.abc import Iterator

import click
from rich.text import Text

from steplab.cli import output
from steplab.cli.allocation import lead_or_serve
from steplab.flows.doctor import diagnose
from steplab.launch.spanning import lead
from steplab.report import runs
from steplab.report.layout import paragraph
from steplab.spec.diagnosis import Diagnosis

_STYLES = {"ok": "", "warning": "yellow", "failure": "red"}


@click.command("doctor")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=60,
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
        output.print_lines(_lines(diagnosis, output.width()))
    return 0 if diagnosis.ok else 1


def _lines(diagnosis: Diagnosis, width: int) -> Iterator[Text]:
    for machine in diagnosis.machines:
        yield paragraph(f"{machine.host}: {runs.hardware(machine.hardware)}", width, "bold")
        yield paragraph(runs.versions(machine), width)
        yield Text()
    for finding in diagnosis.findings:
        place = f" on {finding.host}" if finding.host and diagnosis.machines[1:] else ""
        text = f"{finding.level}, {finding.topic}{place}: {finding.text}"
        yield paragraph(text, width, _STYLES[finding.level])

"""What `doctor` found, for the terminal."""

from collections.abc import Iterator

from rich.text import Text

from steplab.run.doctor.result import Diagnosis
from steplab.ui import runs
from steplab.ui.layout import paragraph

_STYLES = {"ok": "", "warning": "yellow", "failure": "red"}


def lines(diagnosis: Diagnosis, width: int) -> Iterator[Text]:
    for machine in diagnosis.machines:
        yield paragraph(f"{machine.host}: {runs.hardware(machine.hardware)}", width, "bold")
        yield paragraph(runs.versions(machine), width)
        yield Text()
    for finding in diagnosis.findings:
        place = f" on {finding.host}" if finding.host and diagnosis.machines[1:] else ""
        text = f"{finding.level}, {finding.topic}{place}: {finding.text}"
        yield paragraph(text, width, _STYLES[finding.level])

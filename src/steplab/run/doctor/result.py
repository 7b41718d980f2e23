"""What `doctor` finds."""

import msgspec

from steplab.core.environment import Environment

LARGE_BYTES = 16_000_000
"""The larger of the two all-reduces that are timed."""


class DoctorFinding(msgspec.Struct, frozen=True):
    topic: str
    level: str
    """`ok`, `warning` or `failure`."""
    text: str
    host: str | None = None


class Diagnosis(msgspec.Struct, frozen=True):
    machines: list[Environment]
    findings: list[DoctorFinding]

    @property
    def ok(self) -> bool:
        return all(finding.level != "failure" for finding in self.findings)

"""Adds the tests of the workload itself to the result of the comparison."""

from collections.abc import Sequence

from steplab.check.findings import UNTESTED_BACKWARD
from steplab.check.measurements import Audit
from steplab.check.resolution import TOO_COARSE
from steplab.check.result import CheckResult
from steplab.core.controls import Controls


def add_audits(result: CheckResult, audits: Sequence[Audit], controls: Controls) -> None:
    found = [each for audit in audits for each in audit.findings if each.kind not in controls.allow]
    result.findings = [
        *found,
        *result.findings,
    ]  # a cause comes before the difference that it makes
    result.notes += [note for audit in audits for note in audit.notes]
    coarsest = max((audit.resolution for audit in audits), default=0.0)
    if result.resolution is not None:
        result.resolution = max(result.resolution, coarsest)
    errors = [each for each in found if each.severity == "error"]
    untested = [each for each in found if each.kind == UNTESTED_BACKWARD]
    if errors or (controls.strict and found):
        if result.status != "wrong":
            result.status, result.reason = "wrong", (errors or found)[0].message
    elif result.ok and untested:
        result.status = "inconclusive"
        result.reason = f"{untested[0].message}; to pass without it, allow {UNTESTED_BACKWARD}"
    elif result.ok and coarsest >= TOO_COARSE:
        result.status = "inconclusive"
        result.reason = "a custom backward pass rounds too coarsely to be tested; try fp32"

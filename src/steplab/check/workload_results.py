"""Adds what the tests in `worker/workload_tests` found to the result of the comparison."""

from collections.abc import Sequence

from steplab.check.findings import UNTESTED_BACKWARD
from steplab.check.measurements import WorkloadTestResult
from steplab.check.resolution import TOO_COARSE
from steplab.check.result import CheckResult
from steplab.core.controls import Controls


def add_workload_results(
    result: CheckResult, tests: Sequence[WorkloadTestResult], controls: Controls
) -> None:
    found = [each for test in tests for each in test.findings if each.kind not in controls.allow]
    # These go first, because they are often the cause of the comparison's finding.
    result.findings = [*found, *result.findings]
    result.notes += [note for test in tests for note in test.notes]
    coarsest = max((test.resolution for test in tests), default=0.0)
    if result.resolution is not None:
        result.resolution = max(result.resolution, coarsest)
    errors = [each for each in found if each.severity == "error"]
    untested = [each for each in found if each.kind == UNTESTED_BACKWARD]
    if errors or (controls.strict and found):
        if result.status != "wrong":
            result.status, result.reason = "wrong", (errors or found)[0].message
    elif result.ok and untested:
        result.status = "inconclusive"
        result.reason = f"{untested[0].message}; to accept that, pass --allow {UNTESTED_BACKWARD}"
    elif result.ok and coarsest >= TOO_COARSE:
        result.status = "inconclusive"
        result.reason = "a custom backward pass rounds too coarsely to be tested; try fp32"

"""Tests of the workload itself, for faults that comparing with the reference cannot find.

The reference runs the user's model and loss too, so it repeats any fault in them.

To add a kind of finding, name it in `check/findings.py`, write a module here with a function that
takes a `WorkloadTestContext`, add that to `WORKLOAD_TESTS`, and describe it in docs/check.md.
"""

from collections.abc import Callable, Sequence

from steplab.check import findings
from steplab.check.measurements import WorkloadTestResult
from steplab.check.worker.workload_tests.autocast_cache import find_stale_cache
from steplab.check.worker.workload_tests.context import WorkloadTestContext
from steplab.check.worker.workload_tests.custom_backward import find_wrong_backward
from steplab.check.worker.workload_tests.lost_updates import find_lost_updates
from steplab.check.worker.workload_tests.split_step import find_split_dependence

WORKLOAD_TESTS: dict[str, Callable[[WorkloadTestContext], WorkloadTestResult]] = {
    findings.STALE_CACHE: find_stale_cache,
    findings.WRONG_BACKWARD: find_wrong_backward,
    findings.UPDATES_LOST: find_lost_updates,
    findings.SPLIT_CHANGES_GRADIENT: find_split_dependence,
}
"""Each test, under the kind whose `--allow` skips it. A test that does not apply to the setup
returns an empty result."""


def run_workload_tests(
    context: WorkloadTestContext, allowed: Sequence[str]
) -> list[WorkloadTestResult]:
    return [test(context) for kind, test in WORKLOAD_TESTS.items() if kind not in allowed]

"""Finds a step that autocast's cache of cast weights changes.

Autocast casts each weight once in a region and then reuses the copy. That must change no value in
the forward pass, so the test is exact, and finds a fault that is smaller than 16-bit noise.
"""

import torch

from steplab.check.findings import STALE_CACHE, CheckFinding
from steplab.check.measurements import WorkloadTestResult
from steplab.check.worker.steps import StepOutcome
from steplab.check.worker.workload_tests.context import WorkloadTestContext

_ADVICE = (
    "call torch.clear_autocast_cache() after that, or turn the cache off (cache_enabled=False)"
)


def find_stale_cache(context: WorkloadTestContext) -> WorkloadTestResult:
    inputs = context.inputs
    if not inputs.setup.precision.startswith("amp-"):
        return WorkloadTestResult()
    loop = inputs.plain_loop(inputs.setup.precision)
    for step, batches in zip(context.steps, inputs.data, strict=False):
        first = [batches[0][:1]]
        cached = loop.run(step.start, first)
        loop.autocast_cache = False
        fresh = loop.run(step.start, first)
        loop.autocast_cache = True
        message = _difference(cached, fresh)
        if message and not _difference(cached, loop.run(step.start, first)):
            return WorkloadTestResult([CheckFinding(STALE_CACHE, "error", message)])
        loop.next_step()
    return WorkloadTestResult()


def _difference(cached: StepOutcome, fresh: StepOutcome) -> str | None:
    if lost := [name for name in fresh.gradients if name not in cached.gradients]:
        return (
            f"autocast's cache leaves {lost[0]} without a gradient, since the weight was first "
            f"used under no_grad; {_ADVICE}"
        )
    if not torch.allclose(cached.loss, fresh.loss, rtol=1e-5, atol=0, equal_nan=True):
        return (
            f"the loss is {cached.loss:.6g} with autocast's cache and {fresh.loss:.6g} without it, "
            f"since a weight is changed in place after autocast has cast it; {_ADVICE}"
        )
    return None

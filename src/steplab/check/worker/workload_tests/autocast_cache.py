"""Finds a step whose result depends on autocast's cache of cast weights.

Autocast casts each weight once per region and then reuses the copy. Turning that cache off should
change no value in the forward pass, so this test finds a fault even if it is smaller than 16-bit
rounding noise.
"""

import torch

from steplab.check.findings import STALE_CACHE, CheckFinding
from steplab.check.measurements import WorkloadTestResult
from steplab.check.worker.steps import StepOutcome
from steplab.check.worker.workload_tests.context import WorkloadTestContext

_ADVICE = "call torch.clear_autocast_cache() after that, or pass cache_enabled=False to autocast"


def find_stale_cache(context: WorkloadTestContext) -> WorkloadTestResult:
    inputs = context.inputs
    if not inputs.setup.precision.startswith("amp-"):
        return WorkloadTestResult()
    loop = inputs.plain_loop(inputs.setup.precision)
    for step, batches in zip(context.steps, inputs.data, strict=False):
        first = [batches[0][:1]]
        cached = loop.run(step.start, first)
        loop.autocast_cache = False
        uncached = loop.run(step.start, first)
        loop.autocast_cache = True
        message = _difference(cached, uncached)
        if message and not _difference(cached, loop.run(step.start, first)):
            return WorkloadTestResult([CheckFinding(STALE_CACHE, "error", message)])
        loop.next_step()
    return WorkloadTestResult()


def _difference(cached: StepOutcome, uncached: StepOutcome) -> str | None:
    if lost := [name for name in uncached.gradients if name not in cached.gradients]:
        return (
            f"{lost[0]} gets no gradient, because autocast cached its cast copy when it was first "
            f"used, under no_grad; {_ADVICE}"
        )
    if not torch.allclose(cached.loss, uncached.loss, rtol=1e-5, atol=0, equal_nan=True):
        return (
            f"the loss is {cached.loss:.6g} with autocast's cache and {uncached.loss:.6g} without "
            f"it, because a weight is changed in place after autocast has cast it; {_ADVICE}"
        )
    return None

"""Finds a step that autocast's cache of cast weights changes.

Autocast casts each weight once in a region and then reuses the copy. That must change no value in
the forward pass, so the test is exact, and finds a fault that is smaller than 16-bit noise.
"""

from collections.abc import Sequence

import torch

from steplab.check.findings import STALE_CACHE, CheckFinding
from steplab.check.measurements import Audit
from steplab.check.worker.checked_setup import CheckedStep
from steplab.check.worker.plain_loop import PlainLoop, StepDefinition
from steplab.check.worker.steps import StepData, StepOutcome
from steplab.core.workload import Workload

_CURE = "call torch.clear_autocast_cache() after that, or turn the cache off (cache_enabled=False)"


def audit_autocast_cache(
    workload: Workload,
    recipe: StepDefinition,
    steps: Sequence[CheckedStep],
    data: Sequence[StepData],
) -> Audit:
    if not recipe.precision.startswith("amp-"):
        return Audit()
    loop = PlainLoop(workload, recipe, recipe.precision)
    for step, batches in zip(steps, data, strict=False):
        first = [batches[0][:1]]
        cached = loop.run(step.start, first)
        loop.autocast_cache = False
        fresh = loop.run(step.start, first)
        loop.autocast_cache = True
        message = _difference(cached, fresh)
        if message and not _difference(cached, loop.run(step.start, first)):
            return Audit([CheckFinding(STALE_CACHE, "error", message)])
        loop.move_on()
    return Audit()


def _difference(cached: StepOutcome, fresh: StepOutcome) -> str | None:
    if lost := [name for name in fresh.gradients if name not in cached.gradients]:
        return (
            f"autocast's cache leaves {lost[0]} without a gradient, since the weight was first "
            f"used under no_grad; {_CURE}"
        )
    if not torch.allclose(cached.loss, fresh.loss, rtol=1e-5, atol=0, equal_nan=True):
        return (
            f"the loss is {cached.loss:.6g} with autocast's cache and {fresh.loss:.6g} without it, "
            f"since a weight is changed in place after autocast has cast it; {_CURE}"
        )
    return None

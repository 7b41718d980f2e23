"""The weights after each optimizer step, given the gradients that the setup computed.

Adam turns the noise in a gradient near zero into a full step either way, so two honest runs soon
have unlike weights. With the gradients taken as given, and checked apart, a step can be held to
the rounding of the weights themselves.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor, nn

from steplab.jobs.check import pytorch_rule
from steplab.jobs.check.candidate import Step
from steplab.jobs.check.readings import deviation, flat, read
from steplab.jobs.check.steps import Named
from steplab.spec.evidence import Deviation, Reading
from steplab.spec.parity import Tolerance
from steplab.spec.workload import Workload
from steplab.train.optimizers import build_optimizer


class _PlainOptimizer:
    def __init__(
        self, workload: Workload, name: str | None, weights: Named, trained: list[str], wide: bool
    ) -> None:
        self._weights = {key: nn.Parameter(_stepped_as(weights[key], wide)) for key in trained}
        unfused = name and name.removesuffix("-fused")
        self._optimizer = build_optimizer(workload, unfused, list(self._weights.values()))
        self._schedule = workload.lr_schedule(self._optimizer) if workload.lr_schedule else None

    @torch.no_grad()
    def step(self, weights: Named, gradients: Named) -> Named:
        dense_only = isinstance(self._optimizer, torch.optim.Adam | torch.optim.AdamW)
        for name, weight in self._weights.items():
            weight.copy_(weights[name])
            if (grad := gradients.get(name)) is not None:
                weight.grad = (grad.to_dense() if dense_only else grad).to(weight.dtype, copy=True)
        self._optimizer.step()
        self._optimizer.zero_grad()
        if self._schedule:
            self._schedule.step()
        return weights | {name: weight.detach() for name, weight in self._weights.items()}


def _stepped_as(weight: Tensor, wide: bool) -> Tensor:
    if wide:
        return weight.to(torch.promote_types(weight.dtype, torch.float64), copy=True)
    return weight.float() if weight.dtype == torch.float16 else weight.clone()


def update_readings(
    workload: Workload,
    optimizer: str | None,
    steps: Sequence[Step],
    rewritten: Sequence[Named],
    trained: list[str],
    wide: bool,
    tolerance: Tolerance | None,
) -> Iterator[Reading]:
    """`wide` steps the reference in fp64, and a second copy in the setup's own format.
    `rewritten` holds, for each step, the weights that the plain forward pass changed."""
    first = steps[0].start.weights
    exact = _PlainOptimizer(workload, optimizer, first, trained, wide)
    usual = _PlainOptimizer(workload, optimizer, first, trained, False) if wide else None
    for number, step in enumerate(steps, 1):
        before, gradients = step.start.weights | rewritten[number - 1], step.outcome.gradients
        truths = exact.step(before, gradients)
        plains = usual.step(before, gradients) if usual else truths
        for name, value in step.weights_after.items():
            start = flat(before[name])
            truth, plain = flat(truths[name]) - start, flat(plains[name]) - start
            reading = read("update", name, number, truth, flat(value) - start, plain)
            reading.honest = [deviation(plain, truth), Deviation(0.0, _rounding(value))]
            if tolerance:
                eager = plains[name].to(value.dtype)
                reading.passes_pytorch = pytorch_rule.passes(value, eager, truths[name], tolerance)
            yield reading


def _rounding(weight: Tensor) -> float:
    if not (weight.is_floating_point() or weight.is_complex()):
        return 0.0
    limits = torch.finfo(weight.dtype)
    smallest = limits.smallest_normal * math.sqrt(weight.numel())
    return limits.eps / 2 * max(flat(weight).norm().item(), smallest)

"""Compares a step that `accum` or `dp` splits with the same samples as one batch.

The reference splits the step as the setup does, so it cannot see a loss that depends on the split.
Random numbers and batch norm's statistics depend on it by design, and are held fixed here.
"""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steplab.check.findings import SPLIT_CHANGES_GRADIENT, CheckFinding, percent
from steplab.check.measurements import Variant, WorkloadTestResult
from steplab.check.worker import variants
from steplab.check.worker.dispatch_modes import ConstantDraws, RewindableMode, SharedMasks
from steplab.check.worker.distances import deviation, finite, flat
from steplab.check.worker.plain_loop import PlainLoop, StepDefinition
from steplab.check.worker.steps import NamedTensors, SeededMicroBatch, StepOutcome, StepStart
from steplab.check.worker.workload_tests.whole_batches import WholeBatch
from steplab.core.workload import Workload
from steplab.train.patching import patched

_MIN_DIFFERENCE = {"fp32": 1e-2, "fp64": 1e-3}
_ELEMENTS_SAMPLED = 64
_VARYING_COUNT = (
    "The loss is a mean over a count that differs between micro-batches, such as that of unpadded "
    "or masked tokens. Return (sum, count) from the loss, with the count that the mean divides by."
)


class _Incomparable(Exception):
    pass


def audit_split(
    workload: Workload,
    definition: StepDefinition,
    start: StepStart,
    batches: Iterator[WholeBatch],
    in_fp64: bool,
) -> WorkloadTestResult:
    """`workload` has no dropout. `in_fp64` says whether fp64 fits."""
    definition = dataclasses.replace(definition, clip_norm=None, precision="fp32")
    try:
        with variants.global_settings(Variant(no_dropout=True)), _fixed_batch_statistics():
            in_fp32 = _SplitComparison(workload, definition, start, "fp32")
            # In fp32, a ReLU that changed sides can look like a difference.
            exact = (
                partial(_SplitComparison, workload, definition, start, "fp64")
                if in_fp64
                else lambda: in_fp32
            )
            for batch in batches:
                if message := _message(batch, in_fp32, exact):
                    return WorkloadTestResult(
                        [CheckFinding(SPLIT_CHANGES_GRADIENT, "warning", message)]
                    )
    except Exception as error:  # the user's code, on a batch of a size that it may not expect
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        return WorkloadTestResult(
            notes=[f"the step was not compared with its samples as one batch: {cause}"]
        )
    return WorkloadTestResult()


def _message(
    batch: WholeBatch, in_fp32: "_SplitComparison", exact: Callable[[], "_SplitComparison"]
) -> str | None:
    try:
        differs = in_fp32.difference(batch)[0] >= _MIN_DIFFERENCE["fp64"]
    except _Incomparable:  # constant numbers may mask no token at all
        if message := in_fp32.with_shared_draws(batch):
            return message
        raise
    return (differs and exact().message(batch)) or in_fp32.with_shared_draws(batch)


class _SplitComparison:
    def __init__(
        self, workload: Workload, definition: StepDefinition, start: StepStart, precision: str
    ) -> None:
        self._loop = PlainLoop(workload, definition, precision)
        self._start, self._precision = start, precision
        self._constant = ConstantDraws(promote=precision == "fp64")
        for layer in variants.batch_norms(self._loop.model):
            layer.eval()
        self._loop.next_step()

    def difference(self, batch: WholeBatch) -> tuple[float, str]:
        """The largest relative difference in one gradient, and that gradient's name."""
        self._whole, self._split = self._run([batch.whole]), self._run(batch.parts)
        if not (finite(self._whole) and finite(self._split)):
            raise _Incomparable("the loss is not finite once its random numbers are held fixed")
        return _worst(self._split.gradients, self._whole.gradients)

    def message(self, batch: WholeBatch) -> str | None:
        size, name = self.difference(batch)
        if size < _MIN_DIFFERENCE[self._precision]:
            return None
        reseeded = self._run([batch.whole], seed=1)
        if _worst(reseeded.gradients, self._whole.gradients)[0] > size / 10:
            raise _Incomparable("the model draws random numbers that cannot be held fixed")
        return _described(batch, size, name, self._cause(batch))

    def with_shared_draws(self, batch: WholeBatch) -> str | None:
        """Constant numbers give every sample the same count of randomly masked tokens. So here each
        micro-batch gets its rows of the whole batch's numbers. Those may be the wrong rows, so only
        a difference counts that other weights for the micro-batches would remove."""
        if not self._constant.drew_masks:
            return None
        count = len(batch.parts)
        whole = self._run([batch.whole], mode=(kept := SharedMasks()))
        rows = [[_rows(mask, index, count) for mask in kept.masks] for index in range(count)]
        given = SharedMasks([mask for own in reversed(rows) for mask in own])  # the loop's order
        split = self._run(batch.parts, mode=given)
        if not (given.matched and finite(whole) and finite(split)):
            return None
        size, name = _worst(split.gradients, whole.gradients)
        pairs = zip(batch.parts, rows, strict=True)
        parts = (self._run([part], mode=SharedMasks(own)) for part, own in pairs)
        if size < _MIN_DIFFERENCE["fp32"] or not _is_weighted_sum(whole, parts):
            return None
        return _described(batch, size, name, _VARYING_COUNT)

    def _cause(self, batch: WholeBatch) -> str:
        whole, count = _sample(self._whole.gradients, self._whole), len(batch.parts)
        split = _sample(self._split.gradients, self._whole)
        if not self._loop.returns_count and (whole - count * split).norm() < 1e-3 * whole.norm():
            return (
                "The loss is a sum over the samples, and micro-batches are averaged. Return the "
                "mean, or (sum, count)."
            )
        if _is_weighted_sum(self._whole, (self._run([part]) for part in batch.parts)):
            if self._loop.returns_count:
                return (
                    "The loss returns (value, count), but the value is not a sum over what is "
                    'counted. If it is a mean, use reduction="sum".'
                )
            return _VARYING_COUNT
        return (
            "Either the loss adds several means over different counts, or samples affect one "
            "another, as in a contrastive or load-balancing loss or a hand-written batch norm. "
            "Return (sum, count) for the first; for the second, raise batch in place of accum and "
            "dp, or accept it. A hook that clips gradients has this effect too."
        )

    def _run(
        self, parts: Sequence[Any], seed: int = 0, mode: RewindableMode | None = None
    ) -> StepOutcome:
        """Each part runs as a replica does, from the same buffers and attributes."""
        data = [[SeededMicroBatch(part, (seed,))] for part in parts]
        in_fp64 = self._precision == "fp64"
        with variants.default_dtype(torch.float64 if in_fp64 else torch.float32):
            return self._loop.run(self._start, data, mode=mode or self._constant)


def _described(batch: WholeBatch, size: float, name: str, cause: str) -> str:
    return (
        f"split into {len(batch.parts)} micro-batches, the step's gradient of {name} is "
        f"{percent(size)} off that of the same samples as one batch. {cause}"
    )


def _rows(mask: Tensor, index: int, count: int) -> Tensor:
    return mask if len(mask) % count else mask.tensor_split(count)[index]


def _is_weighted_sum(whole: StepOutcome, parts: Iterator[StepOutcome]) -> bool:
    """Whether the whole batch's gradient is a combination of the micro-batches' gradients."""
    target = _sample(whole.gradients, whole)
    matrix = torch.stack([_sample(part.gradients, whole) for part in parts], dim=1)
    weights = torch.linalg.lstsq(matrix, target[:, None], driver="gelsd").solution[:, 0]
    fits = (matrix @ weights - target).norm() < 1e-3 * target.norm()
    return len(target) > 2 * len(weights) and bool(fits)


def _worst(values: NamedTensors, all_expected: NamedTensors) -> tuple[float, str]:
    """A gradient that is zero but for rounding is held to the size of the others."""
    scales = {name: flat(expected).norm().item() for name, expected in all_expected.items()}
    least = 1e-3 * max(scales.values(), default=0.0)
    found = [(0.0, "")]
    for name, expected in all_expected.items() if least else ():
        value = values.get(name, torch.zeros_like(expected))
        found.append((deviation(value, expected).size / max(scales[name], least), name))
    return max(found)


def _sample(gradients: NamedTensors, like: StepOutcome) -> Tensor:
    """The same few elements of each gradient, as one vector."""
    found = []
    for name, shaped in like.gradients.items():
        values = flat(gradients.get(name, torch.zeros_like(shaped)))
        found.append(values[:: max(1, len(values) // _ELEMENTS_SAMPLED)].clone())
    return torch.cat(found)


@contextmanager
def _fixed_batch_statistics() -> Iterator[None]:
    """For batch norm without running statistics, and for calls of the function itself."""
    original = torch.batch_norm

    def batch_norm(input: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Any) -> Tensor:
        zeros = input.new_zeros(input.shape[1])
        return original(input, weight, bias, zeros, zeros + 1, False, 0.0, 1e-5, False)

    with patched(torch, "batch_norm", batch_norm):  # which `F.batch_norm` calls
        yield

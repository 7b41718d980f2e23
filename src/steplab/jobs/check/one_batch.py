"""Compares a step that `accum` or `dp` splits with the same samples as one batch.

The reference splits the step as the setup does, so it cannot see a loss that depends on the split.
Random numbers and batch norm's statistics depend on it by design, and are held fixed here.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from steplab.jobs.check import variants
from steplab.jobs.check.modes import ConstantDraws
from steplab.jobs.check.plain import PlainLoop, Recipe
from steplab.jobs.check.readings import deviation, finite, flat
from steplab.jobs.check.steps import MicroBatch, Named, Outcome, State
from steplab.jobs.check.whole_batches import WholeBatch
from steplab.spec.evidence import Audit, Variant
from steplab.spec.findings import SPLIT_CHANGES_GRADIENT, CheckFinding, percent
from steplab.spec.workload import Workload
from steplab.train.patching import patched

_NOTICEABLE = {"fp32": 1e-2, "fp64": 1e-3}
_SAMPLED = 64


class _Incomparable(Exception):
    pass


def audit_split(
    workload: Workload, recipe: Recipe, start: State, batches: Iterator[WholeBatch], wide: bool
) -> Audit:
    """`workload` has no dropout. `wide` says whether fp64 fits."""
    recipe = dataclasses.replace(recipe, clip_norm=None, precision="fp32")
    try:
        with variants.surroundings(Variant(no_dropout=True)), _fixed_batch_statistics():
            quick = _Comparison(workload, recipe, start, "fp32")
            for batch in batches:
                if quick.difference(batch)[0] < _NOTICEABLE["fp64"]:
                    continue
                # In fp32, a ReLU that changed sides can look the same.
                exact = _Comparison(workload, recipe, start, "fp64") if wide else quick
                if message := exact.message(batch):
                    return Audit([CheckFinding(SPLIT_CHANGES_GRADIENT, "warning", message)])
    except Exception as error:  # the user's code, on a batch of a size that it may not expect
        cause = str(error).partition("\n")[0][:200] or type(error).__name__
        return Audit(notes=[f"the step was not compared with its samples as one batch: {cause}"])
    return Audit()


class _Comparison:
    def __init__(self, workload: Workload, recipe: Recipe, start: State, precision: str) -> None:
        self._loop = PlainLoop(workload, recipe, precision)
        self._start, self._precision = start, precision
        for layer in variants.batch_norms(self._loop.model):
            layer.eval()
        self._loop.move_on()

    def difference(self, batch: WholeBatch) -> tuple[float, str]:
        """The largest relative difference in one gradient, and that gradient's name."""
        self._whole, self._split = self._run([batch.whole]), self._run(batch.parts)
        if not (finite(self._whole) and finite(self._split)):
            raise _Incomparable("the loss is not finite once its random numbers are held fixed")
        return _worst(self._split.gradients, self._whole.gradients)

    def message(self, batch: WholeBatch) -> str | None:
        size, name = self.difference(batch)
        if size < _NOTICEABLE[self._precision]:
            return None
        reseeded = self._run([batch.whole], seed=1)
        if _worst(reseeded.gradients, self._whole.gradients)[0] > size / 10:
            raise _Incomparable("the model draws random numbers that cannot be held fixed")
        return (
            f"split into {len(batch.parts)} micro-batches, the step's gradient of {name} is "
            f"{percent(size)} off that of the same samples as one batch. {self._cause(batch)}"
        )

    def _cause(self, batch: WholeBatch) -> str:
        whole, count = _sample(self._whole.gradients, self._whole), len(batch.parts)
        split = _sample(self._split.gradients, self._whole)
        if (whole - count * split).norm() < 1e-3 * whole.norm():
            return (
                "The loss is a sum over the samples, and micro-batches are averaged. Return the "
                "mean, or (sum, count)."
            )
        parts = [_sample(self._run([part]).gradients, self._whole) for part in batch.parts]
        matrix = torch.stack(parts, dim=1)
        weights = torch.linalg.lstsq(matrix, whole[:, None], driver="gelsd").solution[:, 0]
        if len(whole) > 2 * count and (matrix @ weights - whole).norm() < 1e-3 * whole.norm():
            return (
                "The loss is a mean over a count that differs between micro-batches, such as that "
                "of unpadded tokens. Return (sum, count) from the loss, with the count that the "
                "mean divides by."
            )
        return (
            "Either the loss adds several means over different counts, or samples affect one "
            "another, as in a contrastive or load-balancing loss. Return (sum, count) for the "
            "first; for the second, raise batch in place of accum and dp, or accept it."
        )

    def _run(self, parts: Sequence[Any], seed: int = 0) -> Outcome:
        """Each part runs as a replica does, from the same buffers and attributes."""
        data = [[MicroBatch(part, (seed,))] for part in parts]
        wide = self._precision == "fp64"
        with variants.default_dtype(torch.float64 if wide else torch.float32):
            return self._loop.run(self._start, data, mode=ConstantDraws(promote=wide))


def _worst(values: Named, truths: Named) -> tuple[float, str]:
    """A gradient that is zero but for rounding is held to the size of the others."""
    scales = {name: flat(truth).norm().item() for name, truth in truths.items()}
    least = 1e-3 * max(scales.values(), default=0.0)
    found = [(0.0, "")]
    for name, truth in truths.items() if least else ():
        value = values.get(name, torch.zeros_like(truth))
        found.append((deviation(value, truth).size / max(scales[name], least), name))
    return max(found)


def _sample(gradients: Named, like: Outcome) -> Tensor:
    """The same few elements of each gradient, as one vector."""
    found = []
    for name, shaped in like.gradients.items():
        values = flat(gradients.get(name, torch.zeros_like(shaped)))
        found.append(values[:: max(1, len(values) // _SAMPLED)].clone())
    return torch.cat(found)


@contextmanager
def _fixed_batch_statistics() -> Iterator[None]:
    """For batch norm without running statistics, and for calls of the function itself."""
    stock = F.batch_norm

    def batch_norm(
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        *_: Any,
        **__: Any,
    ) -> Tensor:
        zeros = input.new_zeros(input.shape[1])
        return stock(input, zeros, zeros + 1, weight, bias)

    with patched(F, "batch_norm", batch_norm):
        yield

"""Distances between tensors, measured in fp64 and kept as plain numbers."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from steplab.check.measurements import Deviation, TensorError
from steplab.check.worker.steps import Named, StepOutcome


class StepErrors:
    """One step's tensors against the reference's. Honest runs are added one by one, and let go."""

    def __init__(
        self, step: int, reference: StepOutcome, checked: StepOutcome, plain: StepOutcome
    ) -> None:
        self._reference, self._plain = reference.by_kind(), plain.by_kind()
        self._readings: dict[tuple[str, str], TensorError] = {}
        for kind, truths in self._reference.items():
            found = checked.by_kind()[kind]
            for name in {**truths, **found}:
                self._readings[kind, name] = read(
                    kind, name, step, truths.get(name), found.get(name)
                )

    def add_noise_run(self, outcome: StepOutcome, magnified: float = 1.0) -> None:
        for (kind, name), reading in self._readings.items():
            truth, value = self._reference[kind].get(name), outcome.by_kind()[kind].get(name)
            if truth is None or value is None or value.shape != truth.shape:
                if (truth is None) != (value is None):
                    # Rounding alone decides whether this tensor is reached, as in a routed model.
                    reading.noise_runs.append(Deviation(0.0, math.inf))
                continue
            found = deviation(value, truth)
            reading.noise_runs.append(Deviation(found.along * magnified, found.across * magnified))

    def add_spread(self, outcome: StepOutcome, share: float = 1.0) -> None:
        """Measures a noise run from the first one, which leaves out an error that both have."""
        for (kind, name), reading in self._readings.items():
            plain, value = self._plain[kind].get(name), outcome.by_kind()[kind].get(name)
            truth = self._reference[kind].get(name)
            if plain is None or value is None or value.shape != plain.shape:
                alike = plain is None and value is None
                reading.spread.append(Deviation(0.0, 0.0 if alike else math.inf))
                continue
            usable = truth is not None and truth.shape == plain.shape
            found = deviation(value, plain, truth if usable else None)
            reading.spread.append(Deviation(found.along * share, found.across * share))

    def __iter__(self) -> Iterator[TensorError]:
        return iter(self._readings.values())


def read(
    kind: str, name: str, step: int, truth: Tensor | None, value: Tensor | None
) -> TensorError:
    known = truth if truth is not None else value
    assert known is not None
    scale = 0.0 if truth is None else flat(truth).nan_to_num(0, 0, 0).norm().item()
    reading = TensorError(kind=kind, name=name, step=step, elements=known.numel(), scale=scale)
    if truth is None:
        reading.defect = "there, though the reference has none"
    elif value is None:
        reading.defect = "missing"
    elif value.shape != truth.shape:
        reading.defect = f"of shape {tuple(value.shape)}, not {tuple(truth.shape)}"
    else:
        reading.error = deviation(value, truth)
        if math.isinf(reading.error.across):
            reading.defect = "not finite"
    return reading


def deviation(value: Tensor, truth: Tensor, direction: Tensor | None = None) -> Deviation:
    """`along` is measured in this direction, by default that of the truth."""
    value, truth = flat(value), flat(truth)
    difference = value - truth
    size = difference.norm().item()
    if not math.isfinite(size):
        # A mask of -inf that both sides hold is no difference.
        same = (value == truth) | (value.isnan() & truth.isnan())
        difference, truth = difference.masked_fill(same, 0), truth.nan_to_num(0, 0, 0)
        size = difference.norm().item()
    if not math.isfinite(size):
        return Deviation(0.0, math.inf)
    truth = truth if direction is None else flat(direction).nan_to_num(0, 0, 0)
    scale = truth.norm().item()
    if not size or not scale:
        return Deviation(0.0, size)
    along = torch.dot(difference, truth).item() / scale
    return Deviation(along, torch.add(difference, truth, alpha=-along / scale).norm().item())


def flat(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).double().reshape(-1)


def identical(first: StepOutcome, second: StepOutcome) -> bool:
    pairs = zip(first.by_kind().values(), second.by_kind().values(), strict=True)
    return all(_same(ours, theirs) for ours, theirs in pairs)


def _same(ours: Named, theirs: Named) -> bool:
    return ours.keys() == theirs.keys() and all(
        value.shape == theirs[name].shape and not deviation(value, theirs[name]).size
        for name, value in ours.items()
    )


def finite(outcome: StepOutcome) -> bool:
    return all(tensor.isfinite().all() for tensor in (outcome.loss, *outcome.gradients.values()))

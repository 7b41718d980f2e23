"""Distances between tensors, measured in fp64 and kept as plain numbers."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from steplab.check.measurements import Deviation, TensorError
from steplab.check.worker.steps import NamedTensors, StepOutcome


class StepErrors:
    """Measures one step's tensors against the reference. Noise runs are added one at a time, and
    only their distances are kept, to save memory."""

    def __init__(
        self, step: int, reference: StepOutcome, checked: StepOutcome, plain: StepOutcome
    ) -> None:
        self._reference, self._plain = reference.by_kind(), plain.by_kind()
        self._measurements: dict[tuple[str, str], TensorError] = {}
        for kind, all_expected in self._reference.items():
            found = checked.by_kind()[kind]
            for name in {**all_expected, **found}:
                self._measurements[kind, name] = measure_error(
                    kind, name, step, all_expected.get(name), found.get(name)
                )

    def add_noise_run(self, outcome: StepOutcome, factor: float = 1.0) -> None:
        for (kind, name), measured in self._measurements.items():
            expected, value = self._reference[kind].get(name), outcome.by_kind()[kind].get(name)
            if expected is None or value is None or value.shape != expected.shape:
                if (expected is None) != (value is None):
                    # Rounding can decide whether this tensor is used at all, as for an expert.
                    measured.noise_runs.append(Deviation(0.0, math.inf))
                continue
            found = deviation(value, expected)
            measured.noise_runs.append(Deviation(found.along * factor, found.across * factor))

    def add_spread(self, outcome: StepOutcome, share: float = 1.0) -> None:
        """Measures a noise run against the unperturbed one, which cancels an error that both
        have."""
        for (kind, name), measured in self._measurements.items():
            plain, value = self._plain[kind].get(name), outcome.by_kind()[kind].get(name)
            expected = self._reference[kind].get(name)
            if plain is None or value is None or value.shape != plain.shape:
                alike = plain is None and value is None
                measured.spread.append(Deviation(0.0, 0.0 if alike else math.inf))
                continue
            usable = expected is not None and expected.shape == plain.shape
            found = deviation(value, plain, expected if usable else None)
            measured.spread.append(Deviation(found.along * share, found.across * share))

    def __iter__(self) -> Iterator[TensorError]:
        return iter(self._measurements.values())


def measure_error(
    kind: str, name: str, step: int, expected: Tensor | None, value: Tensor | None
) -> TensorError:
    known = expected if expected is not None else value
    assert known is not None
    scale = 0.0 if expected is None else flat(expected).nan_to_num(0, 0, 0).norm().item()
    measured = TensorError(kind=kind, name=name, step=step, elements=known.numel(), scale=scale)
    if expected is None:
        measured.defect = "present, although the reference has none"
    elif value is None:
        measured.defect = "missing"
    elif value.shape != expected.shape:
        measured.defect = f"of shape {tuple(value.shape)}, not {tuple(expected.shape)}"
    else:
        measured.error = deviation(value, expected)
        if math.isinf(measured.error.across):
            measured.defect = "not finite"
    return measured


def deviation(value: Tensor, expected: Tensor, direction: Tensor | None = None) -> Deviation:
    """Splits `value - expected` into its part along `direction` (default: `expected`) and the
    rest."""
    value, expected = flat(value), flat(expected)
    difference = value - expected
    size = difference.norm().item()
    if not math.isfinite(size):
        # An infinity or a NaN that both sides have, as in an attention mask, is not a difference.
        same = (value == expected) | (value.isnan() & expected.isnan())
        difference, expected = difference.masked_fill(same, 0), expected.nan_to_num(0, 0, 0)
        size = difference.norm().item()
    if not math.isfinite(size):
        return Deviation(0.0, math.inf)
    expected = expected if direction is None else flat(direction).nan_to_num(0, 0, 0)
    scale = expected.norm().item()
    if not size or not scale:
        return Deviation(0.0, size)
    along = torch.dot(difference, expected).item() / scale
    return Deviation(along, torch.add(difference, expected, alpha=-along / scale).norm().item())


def flat(tensor: Tensor) -> Tensor:
    dense = tensor.detach().to_dense()
    return (torch.view_as_real(dense) if dense.is_complex() else dense).double().reshape(-1)


def identical(first: StepOutcome, second: StepOutcome) -> bool:
    pairs = zip(first.by_kind().values(), second.by_kind().values(), strict=True)
    return all(_same(ours, theirs) for ours, theirs in pairs)


def _same(ours: NamedTensors, theirs: NamedTensors) -> bool:
    return ours.keys() == theirs.keys() and all(
        value.shape == theirs[name].shape and not deviation(value, theirs[name]).size
        for name, value in ours.items()
    )


def finite(outcome: StepOutcome) -> bool:
    return all(tensor.isfinite().all() for tensor in (outcome.loss, *outcome.gradients.values()))

"""Works out the resolution: the smallest relative error that a check would have caught."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from steplab.check.tolerances import TensorVerdict
from steplab.check.trials import VariantComparison

FINE_ENOUGH = 0.005
"""At this resolution, no more variants are run to improve it."""
TOO_COARSE = 0.5
"""At this resolution a halved gradient could pass, so the check is inconclusive."""
_MAX_SHARE_ONLY_IN_FP64 = 0.1


@dataclass(frozen=True)
class Resolution:
    resolution: float | None
    """The coarsest of all tensors' resolutions. None if every tensor is zero."""
    weakest: str | None
    """The name of that tensor."""
    factors_only: bool
    """Whether the resolution holds only for a wrong constant factor, as noise hides other
    errors."""
    zero: list[str]
    """Tensors that are zero or negligible in the reference."""
    only_in_fp64: list[str]
    """Tensors that are too noisy in the setup's precision, and could be checked only in fp64."""
    nonzero_count: int
    in_fp64: float | None = None
    """The resolution of the fp64 run alone, if there was one."""

    @property
    def is_inconclusive(self) -> bool:
        return (
            self.resolution is None
            or self.resolution >= TOO_COARSE
            or len(self.zero) > self.nonzero_count
        )


def resolution_of(
    comparisons: Sequence[VariantComparison], precision: str, kind: str
) -> Resolution:
    """Combines all comparisons for one `kind` of tensor: gradients, or outputs in inference."""
    in_precision = _by_name(
        [comparison for comparison in comparisons if not comparison.variant.fp64], kind
    )
    fp64_verdicts = _by_name(
        [comparison for comparison in comparisons if comparison.variant.fp64], kind
    )
    names = {
        measured.name for measured in comparisons[0].trial.measurements if measured.kind == kind
    }
    in_fp64 = {
        name: min(v.resolution for v in verdicts) for name, verdicts in fp64_verdicts.items()
    }
    only_factors_in_fp64 = any(comparison.factors_only for comparison in comparisons)
    any_kind, factors = {}, {}
    for name, verdicts in in_precision.items():
        best = any_kind[name] = min(verdict.resolution for verdict in verdicts)
        if precision == "fp32" and name in in_fp64:
            # The fp64 run shows that the logic is right, but an error in fp32 alone could be as
            # large as the difference that was measured in fp32.
            best = min(best, max(in_fp64[name], _agreement(verdicts)))
        if not only_factors_in_fp64:
            any_kind[name] = best
        factors[name] = min(best, *(verdict.factor_resolution for verdict in verdicts))
    hidden_by_rounding = [
        n
        for n in in_precision
        if factors[n] >= TOO_COARSE and in_fp64.get(n, math.inf) < TOO_COARSE
    ]
    if len(hidden_by_rounding) > _MAX_SHARE_ONLY_IN_FP64 * len(in_precision):
        hidden_by_rounding = []
    kept = in_precision.keys() - set(hidden_by_rounding)
    factors_only = max((any_kind[name] for name in kept), default=0) >= TOO_COARSE
    figures = factors if factors_only else any_kind
    weakest = max(sorted(kept), key=figures.__getitem__, default=None)
    resolution = None if weakest is None else figures[weakest]
    zero = sorted(names - in_precision.keys())
    hidden_by_rounding += [name for name in zero if in_fp64.get(name, math.inf) < TOO_COARSE]
    of_fp64 = None if only_factors_in_fp64 else max(in_fp64.values(), default=None)
    return Resolution(
        resolution, weakest, factors_only, zero, hidden_by_rounding, len(in_precision), of_fp64
    )


def _by_name(comparisons: Sequence[VariantComparison], kind: str) -> dict[str, list[TensorVerdict]]:
    found: dict[str, list[TensorVerdict]] = {}
    for verdict in (verdict for comparison in comparisons for verdict in comparison.verdicts):
        if verdict.measured.kind == kind and not verdict.negligible:
            found.setdefault(verdict.measured.name, []).append(verdict)
    return found


def _agreement(verdicts: list[TensorVerdict]) -> float:
    """The smallest relative error that the tensor had in any comparison."""
    return min(verdict.measured.error.size / verdict.measured.scale for verdict in verdicts)

"""Whether a tensor is further from the reference than honest runs of this model are.

There are two tests. The distance test catches any large difference. The factor test looks only
along the reference's direction: noise spreads over all directions, so a wrong factor stands out
there long before it does in the distance.

Those runs use the model's own code, so they share a fault that it has in one precision only.
Both tests are therefore made once more, with the distance between the runs as the noise: rounding
changes from run to run, and such a bias does not.
"""

import dataclasses
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from steplab.check.measurements import ROUNDING, Deviation, TensorError
from steplab.core.precisions import PRECISIONS

_MARGIN = 3.0
_FACTOR_MARGIN = 4.0
_FINEST = 5e-5
"""Honest fp32 kernels that sum in another order differ by this; moved weights do not show it."""
_FINEST_BIAS = 2e-3
"""Honest code has a bias below this in fp32, from rounded constants and from `finfo(dtype).eps`."""
_NEGLIGIBLE = 1e-3
_ZERO = 1e-7
_LOST = 0.3
_FEW = 64


@dataclass(frozen=True)
class TensorVerdict:
    """Tolerances are distances, like the reading's."""

    reading: TensorError
    tolerance: float
    factor_tolerance: float = math.inf
    negligible: bool = False
    """The true tensor is zero, or as good as, so a relative error means nothing."""
    shared: bool = False
    """Plain eager has the same difference in every run."""
    if_shared: "TensorVerdict | None" = None
    """The verdict that an error would face if plain eager had it too."""

    @property
    def defect(self) -> str | None:
        """Not where honest runs too lose the tensor, or overflow."""
        if self.reading.defect != "not finite" and math.isinf(self.tolerance):
            return None
        return self.reading.defect

    @property
    def excess(self) -> float:
        """How many times its tolerance the error is. Above 1 it is a difference."""
        error = self.reading.error
        if self.defect or (error.size and not self.tolerance):
            return math.inf
        if not error.size or math.isinf(self.tolerance):
            return 0.0
        return max(error.size / self.tolerance, abs(error.along) / self.factor_tolerance)

    @property
    def is_wrong_factor(self) -> bool:
        """The error lies along the reference, where a ReLU that changed sides does not put it."""
        error = self.reading.error
        return self.reading.elements >= 16 and error.across < 0.1 * abs(error.along)

    @property
    def resolution(self) -> float:
        """A relative error of any kind that is caught even if it cancels the noise there is."""
        own = (self.tolerance + min(self.reading.error.size, self.tolerance)) / self.reading.scale
        return max(own, self.if_shared.resolution) if self.if_shared else own

    @property
    def factor_resolution(self) -> float:
        along = self.factor_tolerance + min(abs(self.reading.error.along), self.factor_tolerance)
        own = min(along / self.reading.scale, self.resolution)
        return max(own, self.if_shared.factor_resolution) if self.if_shared else own


def judge(
    readings: Sequence[TensorError], precision: str, find_bias: bool = True
) -> list[TensorVerdict]:
    floor = max(_FINEST, 4 * ROUNDING[precision])
    verdicts = _verdicts(readings, floor)
    if not find_bias:
        return verdicts
    by_spread = [replace(reading, noise_runs=_without_bias(reading)) for reading in readings]
    return [
        _with_bias(verdict, unbiased, precision)
        for verdict, unbiased in zip(
            verdicts, _verdicts(by_spread, max(floor, _FINEST_BIAS)), strict=True
        )
    ]


def _verdicts(readings: Sequence[TensorError], floor: float) -> list[TensorVerdict]:
    pools = {
        kind: _Pool([r for r in readings if r.kind == kind]) for kind in {r.kind for r in readings}
    }
    return [_verdict(reading, pools[reading.kind], floor) for reading in readings]


def _without_bias(reading: TensorError) -> list[Deviation]:
    """Noise that turns a gradient also shortens it along the true one, alike in every run."""
    if not reading.scale:
        return reading.spread
    return [
        Deviation(abs(run.along) + min(run.size, run.size**2 / reading.scale / 2), run.across)
        for run in reading.spread
    ]


def _with_bias(verdict: TensorVerdict, unbiased: TensorVerdict, precision: str) -> TensorVerdict:
    reading = verdict.reading
    # In fp16 a tiny gradient underflows in every run, whatever the code.
    underflows = verdict.negligible and PRECISIONS[precision].computes_in == "float16"
    if not reading.spread or verdict.excess > 1 or underflows:
        return verdict
    if unbiased.excess > 1 and _plain_differs_too(reading, unbiased):
        return dataclasses.replace(unbiased, reading=reading, shared=True)
    if precision == "fp32" or unbiased.negligible:
        return verdict
    return dataclasses.replace(verdict, if_shared=unbiased)


def _plain_differs_too(reading: TensorError, unbiased: TensorVerdict) -> bool:
    if reading.defect:
        return all(math.isinf(run.size) for run in reading.noise_runs)
    runs = (replace(reading, error=run) for run in reading.noise_runs)
    return all(dataclasses.replace(unbiased, reading=run).excess > 0.5 for run in runs)


class _Pool:
    """What the tensors of one kind say about each other. A few runs tell little about one alone."""

    def __init__(self, readings: list[TensorError]) -> None:
        self._largest: dict[tuple[int, str], float] = defaultdict(float)
        for reading in readings:
            key = reading.step, reading.module
            self._largest[key] = max(self._largest[key], _per_element(reading))
        self._usual = _median(_per_element(r) for r in readings if r.scale)
        seen = [r for r in readings if r.scale and not self.is_negligible(r)]
        self.noise = _median(_noise(r) / r.scale for r in seen)
        self.lean = _median(_along(r) / _noise(r) for r in seen if 0 < _noise(r) < math.inf)
        """The usual share of noise that lies along the reference."""
        self.along: dict[str, float] = defaultdict(float)
        for reading in seen:
            self.along[reading.name] = max(
                self.along[reading.name], _along(reading) / reading.scale
            )

    def neighbourhood(self, reading: TensorError) -> float:
        """The norm that the tensor would have with elements like those around it."""
        element = max(self._usual, self._largest[reading.step, reading.module])
        return element * math.sqrt(reading.elements)

    def is_negligible(self, reading: TensorError) -> bool:
        """Tiny and also lost in noise, as a bias ahead of batch norm is."""
        around, scale = self.neighbourhood(reading), reading.scale
        noise = _noise(reading)
        if scale <= _ZERO * around and not noise:  # every run gave exactly the same
            noise = reading.error.size
        return not scale or (scale <= _NEGLIGIBLE * around and noise > _LOST * scale)


def _verdict(reading: TensorError, pool: _Pool, floor: float) -> TensorVerdict:
    noise, scale = _noise(reading), reading.scale
    margin = _MARGIN * (1 + 3 / math.sqrt(max(1, reading.elements)))  # few elements, lucky runs
    if reading.kind == "update":  # the gradients are given, so their precision plays no part
        return TensorVerdict(reading, max(margin * noise, _FINEST * scale))
    if pool.is_negligible(reading):
        around = pool.neighbourhood(reading) if reading.kind == "gradient" else 0.0
        return TensorVerdict(reading, max(4 * margin * noise, floor * around), negligible=True)
    if reading.elements < _FEW:
        noise = max(noise, pool.noise * scale)
    tolerance = max(margin * noise, floor * scale)
    if reading.kind not in ("gradient", "output"):
        return TensorVerdict(reading, tolerance)
    along = max(pool.along[reading.name] * scale, pool.lean * noise)
    factor_tolerance = min(_FACTOR_MARGIN * along, _beside_own_noise(reading))
    return TensorVerdict(reading, tolerance, max(factor_tolerance, floor * scale))


def _beside_own_noise(reading: TensorError) -> float:
    """The checked run may have had less noise than honest runs allow for, and shows how much."""
    leans = [
        abs(run.along) / run.across if run.across else math.inf
        for run in reading.noise_runs
        if run.size
    ]
    if reading.elements < 8 or not leans or max(leans) > 1:
        return math.inf
    return 10 * max(0.3, *leans) * reading.error.across


def _noise(reading: TensorError) -> float:
    return max((run.size for run in reading.noise_runs), default=0.0)


def _along(reading: TensorError) -> float:
    return max((abs(run.along) for run in reading.noise_runs), default=0.0)


def _per_element(reading: TensorError) -> float:
    return reading.scale / math.sqrt(max(1, reading.elements))


def _median(values: Iterable[float]) -> float:
    return statistics.median(list(values) or [0.0])

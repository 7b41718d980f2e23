"""Fits the models' coefficients to timings of single operators, whole steps or collectives.

The fit minimises relative errors, with a loss that is robust to outliers. A small penalty keeps
each coefficient near its starting value, so one that the timings say nothing about stays there.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
from scipy.optimize import least_squares
from scipy.sparse import csr_array

from steplab.predict.collectives import sent_share
from steplab.predict.kernels.costs import HardwareCosts
from steplab.predict.kernels.decompose import KernelModel, ModelledKernel, is_fallback, kernels
from steplab.predict.kernels.device import ModelledDevice
from steplab.predict.operators import Operator
from steplab.sim.hardware.profile import HardwareProfile, KernelFit, LatencyAndBandwidth

Key = tuple[str, str]
"""The name of a family of kernels (one of `PARTS`), and of one of its coefficients."""

_NOISE = 0.08  # the error beyond which a timing counts as an outlier
_LARGEST_MOVE = np.log(1000)  # how far a coefficient may move
_STEP = 1e-3
_LAUNCH = 30e-6


class Timings:
    """Measured times, each the sum of some kernels. The kernels' sizes are stored as arrays, so a
    model computes all its kernels in one call."""

    def __init__(self, timed: Sequence[tuple[Iterable[ModelledKernel], float]]) -> None:
        self.seconds = np.array([seconds for _, seconds in timed])
        places: dict[KernelModel, dict[Any, int]] = defaultdict(dict)
        entries = defaultdict(list)
        for row, (found, _) in enumerate(timed):
            for model, sizes, times in found:
                place = places[model].setdefault(sizes, len(places[model]))
                entries[model].append((times, row, place))
        self._groups = {}
        for model, distinct in places.items():
            counts, rows, columns = zip(*entries[model], strict=True)
            matrix = csr_array((counts, (rows, columns)), (len(timed), len(distinct)), float)
            self._groups[model] = (_columns(list(distinct)), matrix)

    def predict(self, device: ModelledDevice) -> np.ndarray:
        return self.sum(device, self._groups)

    def sum(self, device: ModelledDevice, models: Iterable[KernelModel]) -> np.ndarray:
        """The time in these models' kernels."""
        total = np.zeros(len(self.seconds))
        for model in models:
            sizes, matrix = self._groups[model]
            total += matrix @ model.seconds(device, sizes)
        return total

    def readers(self, device: ModelledDevice) -> dict[Key, list[KernelModel]]:
        """The coefficients that matter here, each with the models that read it."""
        readers = defaultdict(list)
        for model in self._groups:
            parts = {name: _ReadTracker(part) for name, part in device.parts.items()}
            self.sum(device._replace(parts=parts), [model])
            for name, part in parts.items():
                for coefficient in sorted(part.read):
                    readers[name, coefficient].append(model)
        return readers


class _ReadTracker(dict[str, float]):
    def __init__(self, values: Any) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> float:
        self.read.add(key)
        return super().__getitem__(key)


def _columns(records: list[Any]) -> Any:
    """One record of arrays, from records of numbers."""
    if isinstance(records[0], tuple):
        return type(records[0])(*(_columns(list(field)) for field in zip(*records, strict=True)))
    return np.array(records, float)


def fit(
    device: ModelledDevice,
    timings: Timings,
    free: Iterable[Key],
    regularization: float = 0.05,
    launches: Sequence[int] | None = None,
    limits: Mapping[Key, tuple[float, float]] | None = None,
) -> tuple[ModelledDevice, np.ndarray]:
    """Returns the device with its `free` coefficients fitted, and the seconds of each kind of
    launch.

    Moving a coefficient by a factor of e is penalised like an error of `regularization` in one
    timing. If the timings include the host's launch, `launches` has the kind of launch of each one,
    as a number. `limits` has the physical bounds of some coefficients.
    """
    readers = timings.readers(device)
    keys = [key for key in free if key in readers]
    kinds = np.zeros((len(timings.seconds), 0))
    if launches is not None:
        kinds = np.eye(max(launches) + 1)[list(launches)]
    start = np.array([device.parts[part][name] for part, name in keys] + [_LAUNCH] * kinds.shape[1])

    bounds = np.array([[-_LARGEST_MOVE, _LARGEST_MOVE]] * len(start))
    for place, key in enumerate(keys):
        if limits and key in limits:
            bounds[place] = np.log(np.array(limits[key]) / start[place])

    def at(x: np.ndarray) -> tuple[ModelledDevice, np.ndarray]:
        values = start * np.exp(x)
        return changed(device, dict(zip(keys, values, strict=False))), values[len(keys) :]

    def residuals(x: np.ndarray) -> np.ndarray:
        moved, launch = at(x)
        return np.r_[
            np.log((timings.predict(moved) + kinds @ launch) / timings.seconds), regularization * x
        ]

    def jacobian(x: np.ndarray) -> np.ndarray:
        # A coefficient affects few models, so only those are computed again.
        here, launch = at(x)
        base = {model: timings.sum(here, [model]) for key in keys for model in readers[key]}
        slopes = [
            (timings.sum(at(x + step)[0], readers[key]) - sum(base[m] for m in readers[key]))
            / _STEP
            for key, step in zip(keys, np.eye(len(x)) * _STEP, strict=False)
        ]
        total = timings.predict(here) + kinds @ launch
        relative = np.column_stack([*slopes, kinds * launch]) / total[:, None]
        return np.vstack([relative, regularization * np.eye(len(x))])

    def loss(squares: np.ndarray) -> np.ndarray:
        root = np.sqrt(1 + squares)
        robust = np.array([2 * (root - 1), 1 / root, -0.5 / root**3])
        penalties = squares[len(timings.seconds) :]  # penalties stay quadratic
        robust[:, len(timings.seconds) :] = (
            penalties,
            np.ones_like(penalties),
            np.zeros_like(penalties),
        )
        return robust

    best = least_squares(
        residuals,
        np.clip(0, *bounds.T),
        jacobian,
        bounds=tuple(bounds.T),
        loss=loss,
        f_scale=_NOISE,
        ftol=1e-4,
        max_nfev=40,
    )
    return at(best.x)


def changed(device: ModelledDevice, values: dict[Key, float]) -> ModelledDevice:
    parts = {name: dict(part) for name, part in device.parts.items()}
    for (part, name), value in values.items():
        parts[part][name] = float(value)
    return device._replace(parts=parts)


def fit_operators(
    profile: HardwareProfile, timed: Iterable[tuple[Operator, float]]
) -> HardwareProfile:
    """Fits each family of kernels that these operators use to their measured seconds."""
    device = HardwareCosts(profile).device
    usable = ((op, seconds) for op, seconds in timed if seconds > 0 and not is_fallback(op))
    rows = [(kernels(op, device.sheet, device.gpu), seconds) for op, seconds in usable]
    rows = [(found, seconds) for found, seconds in rows if found]
    parts = dict(profile.parts)
    # Each family uses the coefficients of those before it, and must not change them.
    for family in ("memory", "matmul", "convolution", "attention"):
        own = [row for row in rows if row[0][0].model.family == family]
        names = sorted({found[0].model.part for found, _ in own})
        free = [(name, coefficient) for name in names for coefficient in device.parts[name]]
        if own:
            device, _ = fit(device, Timings(own), free)
        for name in names:
            count = sum(found[0].model.part == name for found, _ in own)
            parts[name] = KernelFit(
                "measured", rounded(device.parts[name]), f"{count} timed operators"
            )
    return msgspec.structs.replace(profile, parts=parts)


def rounded(values: Any) -> dict[str, float]:
    """To four digits, which is more than any timing supports."""
    return {name: float(f"{value:.4g}") for name, value in values.items()}


def fit_collective(
    kind: str, ranks: int, timed: Iterable[tuple[float, float]], protocols: int = 3
) -> list[LatencyAndBandwidth]:
    """An entry of `NodeLinks.lines`, from (bytes, seconds) as in `HardwareCosts.collective`."""
    sizes, seconds = np.array(sorted(timed)).T
    return fit_lines(sizes * sent_share(kind, ranks), seconds, protocols)


def fit_lines(sent: np.ndarray, seconds: np.ndarray, count: int) -> list[LatencyAndBandwidth]:
    """The `count` lines whose minimum is closest to these times, which must be sorted by size."""
    least, rate = seconds[:3].min(), sent[-1] / seconds[-1]

    def solve(spread: float) -> Any:
        steps = np.linspace(0, 1, count) if count > 1 else np.ones(1)
        start = np.log(np.r_[least * spread**steps, rate / spread ** (0.5 - steps / 2)])

        def residuals(x: np.ndarray) -> np.ndarray:
            times = np.exp(x[:count]) + sent[:, None] / np.exp(x[count:])
            return np.r_[np.log(times.min(axis=1) / seconds), 0.01 * (x - start)]

        # No line may have a much higher bandwidth than the largest message reached.
        most = np.r_[np.full(count, np.inf), np.full(count, np.log(1.25 * rate))]
        return least_squares(
            residuals, start, bounds=(-np.inf, most), loss="soft_l1", f_scale=0.05, ftol=1e-4
        )

    best = np.exp(min(map(solve, (2, 8)), key=lambda result: result.cost).x)
    return sorted_lines(zip(best[:count] * 1e6, best[count:] / 1e9, strict=True))


def sorted_lines(pairs: Iterable[tuple[float, float]]) -> list[LatencyAndBandwidth]:
    """Without those that are never the fastest."""
    lines: list[LatencyAndBandwidth] = []
    for us, gbps in sorted(pairs):
        line = LatencyAndBandwidth(float(f"{us:.4g}"), max(float(f"{gbps:.4g}"), 0.01))
        if not lines or line.gbps > lines[-1].gbps:
            lines.append(line)
    return lines

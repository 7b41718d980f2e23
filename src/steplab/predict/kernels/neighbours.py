"""Estimates a CPU operator's time from the most similar operators that were timed.

It interpolates the factor by which a kernel is slower than the machine's best rates. That factor
changes little from one size to the next, and stays sensible far beyond the timed sizes.
"""

import math
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from steplab.predict.kernels import memory_variants
from steplab.predict.operators import (
    Attention,
    Convolution,
    Lookup,
    Matmul,
    Operator,
    Recurrent,
    Rows,
)
from steplab.sim.hardware.processor import CpuRates, OperatorSample

_CALL_SECONDS = 4e-6
_CONVOLUTION_SECONDS = 40e-6  # oneDNN looks up its kernel, and reorders three tensors
_NEIGHBOURS = 4
_CLOSE = 0.15  # nearer samples get about equal weight, which averages out their noise
_UNKNOWN_FACTOR = 2.0


def ideal(op: Operator, gflops: float, gbps: float) -> float:
    """Seconds at the best rates."""
    call = _CONVOLUTION_SECONDS if op.kind == "convolution" else _CALL_SECONDS
    return call + op.flops / (gflops * 1e9) + (op.read + op.written) / (gbps * 1e9)


def samples_of(
    timed: Iterable[tuple[Operator, float]], gflops: float, gbps: float
) -> dict[str, list[OperatorSample]]:
    samples = defaultdict(list)
    for op, seconds in timed:
        factor = float(f"{seconds / ideal(op, gflops, gbps):.3g}")
        samples[" ".join(_kernel(op))].append(OperatorSample(factor, _log_sizes(op)))
    return dict(sorted(samples.items()))


class NearestTimings:
    def __init__(self, rates: CpuRates) -> None:
        self._rates = rates
        self._groups: dict[tuple[object, ...], list[OperatorSample]] = defaultdict(list)
        for kernel, samples in rates.samples.items():
            for sample in samples:
                for group in _groups(kernel.split(), len(sample.log_sizes)):
                    self._groups[group].append(sample)

    def seconds(self, op: Operator) -> tuple[float, bool]:
        """The time, and whether it is only a guess because this kernel was never timed."""
        best, log_sizes = ideal(op, self._rates.gflops, self._rates.gbps), _log_sizes(op)
        for level, group in enumerate(_groups(_kernel(op), len(log_sizes))):
            if samples := self._groups.get(group):
                # A plain loop over memory takes much the same time whatever it computes.
                alike = level < 2 or (level == 2 and op.kind in ("elementwise", "copy", "fill"))
                return best * _factor(samples, log_sizes), not alike
        return best * _UNKNOWN_FACTOR, True


def _groups(kernel: list[str], sizes: int) -> list[tuple[object, ...]]:
    """The keys of the groups that a kernel belongs to, from the most specific to the least."""
    kind, dtype, name, variant, *_ = [*kernel, "", "", ""]
    return [
        (sizes, dtype, name, variant),
        (sizes, dtype, name),
        (sizes, kind, dtype, "", variant),
        (sizes, kind),
    ]


def _factor(samples: list[OperatorSample], log_sizes: tuple[float, ...]) -> float:
    distances = np.linalg.norm(np.array([each.log_sizes for each in samples]) - log_sizes, axis=1)
    nearest = np.argsort(distances, kind="stable")[:_NEIGHBOURS]
    logs = np.log([samples[index].factor for index in nearest])
    return math.exp(np.average(logs, weights=(distances[nearest] + _CLOSE) ** -2))


def _kernel(op: Operator) -> list[str]:
    name = op.short_name.removesuffix("_")
    if op.kind == "matmul":  # one BLAS routine serves them all
        name = "bmm" if "b" in name else "mm"
    return [op.kind, op.dtype, name, _variant(op)]


def _variant(op: Operator) -> str:
    """The properties for which torch chooses another implementation."""
    if any(array.stored is not None for array in (*op.inputs, *op.outputs)):
        return "sparse"
    match op.sizes:
        case Matmul(layout=layout):
            return layout
        case Convolution() as conv:
            depthwise = conv.groups > 1 and conv.groups == conv.in_channels
            form = "depthwise" if depthwise else "grouped" if conv.groups > 1 else "dense"
            traits = {
                "pointwise": math.prod(conv.kernel) == 1,
                "thin": conv.in_channels <= 4,
                "transposed": conv.transposed,
                "last": conv.channels_last,
            }
            return "-".join([form, *(name for name, holds in traits.items() if holds)])
    return memory_variants.describe(op)[0]


def _log_sizes(op: Operator) -> tuple[float, ...]:
    """The logarithms of its sizes, each weighted by its effect on the kernel's efficiency."""
    moved = op.read + op.written
    sizes: list[tuple[float, float]]
    match op.sizes:
        case Matmul(b=b, m=m, n=n, k=k):
            sizes = [(b, 0.3), (m, 1), (n, 1), (k, 1)]
        case Convolution() as c:
            channels = [(c.in_channels, 0.7), (c.out_channels, 0.7)]
            steps = [(math.prod(c.kernel), 1.0), (math.prod(c.stride), 1.0)]
            sizes = [(min(c.batch, 2), 1), (c.batch, 0.5), (math.prod(c.out_size), 0.6)]
            sizes += channels + steps
        case Attention() as a:
            sizes = [(a.batch * a.heads, 0.3), (a.queries, 1), (a.keys, 1), (a.head_size, 1)]
        case Recurrent() as r:
            sizes = [(r.batch, 1), (r.steps, 0.5), (r.inputs, 0.5), (r.hidden, 1)]
        case Lookup() as table:
            sizes = [(moved, 1), (table.width, 0.5), (table.lookups, 0.3)]
        case Rows() as rows:
            sizes = [(moved, 1), (rows.width, 0.5)]
        case _:
            sizes = [(moved, 1)]
    return tuple(round(weight * math.log(max(size, 1)), 2) for size, weight in sizes)

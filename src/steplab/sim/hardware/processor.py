"""What `steplab calibrate` measures of a CPU, which is no smaller GPU: its operators' speeds follow
no formula, and its memory comes from the system page by page."""

from typing import Annotated

import msgspec

STEADY = 1.15
"""Within this factor of its best, a yardstick shows only its own noise."""

Count = Annotated[int, msgspec.Meta(ge=1, le=10**6)]
Bytes = Annotated[int, msgspec.Meta(ge=0, le=2**50)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e10)]
Microseconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)]


class OperatorSample(msgspec.Struct, frozen=True, array_like=True):
    """One timed operator."""

    factor: Positive
    """Its time over that of its FLOPs and bytes at the best rates."""
    place: tuple[Annotated[float, msgspec.Meta(ge=-1e3, le=1e3)], ...]
    """Logarithms of its sizes; see `predict/kernels/neighbours.py`."""


class CpuRates(msgspec.Struct, frozen=True, kw_only=True):
    """Of a rank with a certain number of threads."""

    gflops: Positive
    gbps: Positive
    """Read and written, beyond the caches."""
    fresh_gbps: Positive
    """Memory that is faulted in and given back, besides the time to write it."""
    pass_call_us: Microseconds
    """Python, modules and autograd, for each operator of a forward or backward pass."""
    update_call_us: Microseconds
    """Python, for each operator of the optimizer."""
    slowdown: dict[Count, Annotated[float, msgspec.Meta(gt=0, le=1e4)]] = {}
    """As `Profile.slowdown`."""
    contention: Annotated[float, msgspec.Meta(ge=0, le=10)] | None = None
    """As `Profile.contention`."""
    yardstick_us: Positive
    """The best time of a fixed piece of work, which tells later how the pace has changed."""
    samples: dict[str, list[OperatorSample]] = {}
    """By kernel."""


class CpuProfile(msgspec.Struct, frozen=True, kw_only=True):
    rates: Annotated[dict[Count, CpuRates], msgspec.Meta(min_length=1)]
    """By the threads of a rank."""
    library_bytes: Bytes
    """What training adds to a process besides tensors: code, generated kernels and buffers."""

    def nearest(self, threads: int) -> int:
        """The number of threads that was measured."""
        return min(self.rates, key=lambda count: max(count / threads, threads / count))


class TimedOperators(msgspec.Struct, frozen=True):
    """What a worker found of some operators."""

    seconds: list[float | None]
    """None for one that cannot be timed. The list ends early if the time ran out."""
    yardstick_us: float
    """Its best time, at whose pace the operators' are given."""
    usual_us: float
    """Its median time meanwhile."""
    crowded: bool
    """The worker had to wait for its cores, so these times are too long."""

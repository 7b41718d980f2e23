"""What `steplab calibrate` measures on a CPU.

The models of GPU kernels do not suit a CPU: its operators' speeds follow no formula, and it gets
its memory from the system page by page. So its profile keeps the timings themselves.
"""

from typing import Annotated

import msgspec

NOISE_FACTOR = 1.15
"""If the reference computation is within this factor of its best time, the change is only noise."""

Count = Annotated[int, msgspec.Meta(ge=1, le=10**6)]
Bytes = Annotated[int, msgspec.Meta(ge=0, le=2**50)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=1e10)]
Microseconds = Annotated[float, msgspec.Meta(ge=0, le=1e10)]


class OperatorSample(msgspec.Struct, frozen=True, array_like=True):
    """One timed operator."""

    factor: Positive
    """Its time, divided by the time that its FLOPs and bytes would take at the best rates."""
    log_sizes: tuple[Annotated[float, msgspec.Meta(ge=-1e3, le=1e3)], ...]
    """Logarithms of its sizes; see `predict/kernels/neighbours.py`."""


class CpuRates(msgspec.Struct, frozen=True, kw_only=True):
    """The speeds of a rank with a certain number of threads."""

    gflops: Positive
    gbps: Positive
    """The memory's bandwidth, on tensors that are larger than the caches."""
    fresh_gbps: Positive
    """The rate at which new pages are faulted in and unmapped, without the time to write them."""
    pass_call_us: Microseconds
    """The time in Python and autograd for each operator of a forward or backward pass."""
    update_call_us: Microseconds
    """The time in Python for each operator of the optimizer."""
    slowdown: dict[Count, Annotated[float, msgspec.Meta(gt=0, le=1e4)]] = {}
    """As `HardwareProfile.slowdown`."""
    contention: Annotated[float, msgspec.Meta(ge=0, le=10)] | None = None
    """As `HardwareProfile.contention`."""
    reference_us: Positive = msgspec.field(name="yardstick_us")
    """The best time of a fixed reference computation. Later timings of it show changes in speed."""
    samples: dict[str, list[OperatorSample]] = {}
    """By kernel."""


class CpuProfile(msgspec.Struct, frozen=True, kw_only=True):
    rates: Annotated[dict[Count, CpuRates], msgspec.Meta(min_length=1)]
    """By the threads of a rank."""
    library_bytes: Bytes
    """What training adds to a process besides tensors: code, generated kernels and buffers."""

    def nearest(self, threads: int) -> int:
        """The measured number of threads that is closest to `threads`."""
        return min(self.rates, key=lambda count: max(count / threads, threads / count))


class TimedOperators(msgspec.Struct, frozen=True):
    """The times that a worker measured for some operators."""

    seconds: list[float | None]
    """None for one that cannot be timed. The list ends early if the time ran out."""
    reference_us: float
    """The reference computation's best time. `seconds` are corrected to that speed."""
    median_reference_us: float
    """The reference computation's median time during these timings."""
    disturbed: bool
    """The worker had to wait for its cores, so these times are too long."""

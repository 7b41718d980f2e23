"""A prediction beside a measurement of the same case."""

import msgspec

FIGURES = ("step", "active", "memory")


class Validation(msgspec.Struct, frozen=True, kw_only=True):
    """An error is the predicted value divided by the measured one, minus one."""

    status: str
    """The measurement's status. Any but `ok` comes with a reason and without figures."""
    reason: str | None = None
    step_ms: float | None = None
    """As `bench` gives it, less any wait for data."""
    active_ms: float | None = None
    """The mean rank's time in operators, from a short profile."""
    peak_memory_mb: float | None = None
    step_error: float | None = None
    active_error: float | None = None
    memory_error: float | None = None


class ErrorSummary(msgspec.Struct, frozen=True, kw_only=True):
    """The absolute errors of one figure over several cases."""

    cases: int
    geometric_mean: float
    mean: float
    worst: float

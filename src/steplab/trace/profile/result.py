"""What `profile` gives for a case, in its JSON and in the store."""

from steplab.core.result import Range, Result
from steplab.trace.result import Analysis, TraceDigest


class ProfileResult(Result, kw_only=True):
    step_ms: float | None = None
    """The median step just before the profiler was attached, as `bench` would give it."""
    step_ci_ms: Range | None = None
    profiled_step_ms: float | None = None
    """The median of the recorded steps."""
    profiler_overhead: float | None = None
    """`profiled_step_ms / step_ms - 1`."""
    recorded_steps: int | None = None
    compute_ms: float | None = None
    """This and the next two are means over the recorded steps and the ranks."""
    exposed_comm_ms: float | None = None
    idle_ms: float | None = None
    trace_folder: str | None = None
    """Relative to the store. Run `steplab trace` on it for the full analysis."""
    traces: list[str] = []
    """Each rank's trace file, relative to the store."""
    analysis: Analysis | None = None
    """With only the largest rows of each table, and without overheads."""
    digest: TraceDigest | None = None
    """What a diff with another profile needs."""

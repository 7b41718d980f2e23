"""What `profile` gives for a case, in its JSON and in the store."""

from steplab.core.result import Range, Result
from steplab.trace.result import Analysis, TraceDigest


class ProfileResult(Result, kw_only=True):
    step_ms: float | None = None
    """The median step just before the profiler was attached, as `bench` would give it."""
    step_ci_ms: Range | None = None
    profiled_step_ms: float | None = None
    """The same of the recorded steps."""
    profiler_overhead: float | None = None
    """By what fraction the recorded steps are longer."""
    recorded_steps: int | None = None
    compute_ms: float | None = None
    """Of a recorded step, as the mean over steps and ranks; so are the next two."""
    exposed_comm_ms: float | None = None
    idle_ms: float | None = None
    trace_folder: str | None = None
    """Within the store. `steplab trace` on it gives the analysis in full."""
    traces: list[str] = []
    """Each rank's file, within the store."""
    analysis: Analysis | None = None
    """With only the largest rows of each table, and without overheads."""
    digest: TraceDigest | None = None
    """What a diff with another profile needs."""

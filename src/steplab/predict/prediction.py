"""What a simulated step comes to. These records are the JSON output and the stored form alike."""

import msgspec

from steplab.core.pipeline_plan import PipelinePlan


class PredictedBreakdown(msgspec.Struct, frozen=True, kw_only=True):
    """Of the mean rank's step. The first four fields add up to the step."""

    compute_ms: float
    exposed_comm_ms: float
    """What the step would lose if communication took no time."""
    host_ms: float
    """What it would then lose if the host took none: Python, dispatch and launches."""
    bubble_ms: float
    """The wait for other ranks that would still be left: a pipeline's, or that of uneven shards."""
    by_phase_ms: dict[str, float]
    """`compute_ms` by data, forward, backward, gradients (copies for communication), optimizer."""
    by_kind_ms: dict[str, float]
    """`compute_ms` by kind of operator, the largest first."""
    comm_ms: float
    """All of a rank's communication, whether exposed or hidden."""


class OperatorCost(msgspec.Struct, frozen=True, kw_only=True):
    """The calls of one operator on equal arguments, in one phase of the mean rank's step."""

    name: str
    kind: str
    phase: str
    shapes: str
    dtype: str
    calls: float
    each_us: float
    total_ms: float
    source: str
    """What the cost rests on."""
    fallback: bool


class Prediction(msgspec.Struct, frozen=True, kw_only=True):
    step_ms: float
    breakdown: PredictedBreakdown
    rank_memory_mb: list[float]
    """Of each rank that was simulated: one for all replicas, else one for each stage or shard."""
    memory_limit_mb: float
    """What a rank may use: the given limit, or the device's memory less what it cannot fill."""
    fallback_share: float
    """Of the compute time."""
    operators: list[OperatorCost]
    """The costliest first."""
    plan: PipelinePlan | None = None

    @property
    def peak_memory_mb(self) -> float:
        return max(self.rank_memory_mb)

    @property
    def fits(self) -> bool:
        return self.peak_memory_mb <= self.memory_limit_mb

"""What `bench` gives for a case, in its JSON and in the store."""

from typing import ClassVar

from steplab.core.result import Range, Result


class BenchResult(Result, kw_only=True):
    _has_history: ClassVar[bool] = True

    step_ms: float | None = None
    """A long run's mean step: the median, with any wait for data and the costs that recur."""
    step_ci_ms: Range | None = None
    """Its 95% interval; under six steps, their range."""
    median_step_ms: float | None = None
    """Without the costs that recur. In a result that lacks it, `step_ms` is without them too."""
    periods: list[int] = []
    """Each N for which a cost was found to come every Nth step."""
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    flops_per_s: float | None = None
    """The model's useful matrix, convolution and attention work, over all ranks."""
    utilisation: float | None = None
    """`flops_per_s` as a share of the devices' peak, where that is known."""
    peak_memory_mb: float | None = None
    """The largest rank's: allocated memory on a GPU, resident memory on a CPU."""
    rank_memory_mb: list[float] = []
    idle_memory_mb: float | None = None
    """What the largest rank held before it built the model."""
    data_wait_ms: float | None = None
    """The mean part of a step spent waiting for the workload's loader."""
    scaling_efficiency: float | None = None
    """Throughput per replica, over that of the run's same case at its smallest `dp`."""
    warmup_s: float | None = None
    """The time of the untimed steps, compiling included."""
    warmup_steps: int | None = None
    compile_s: float | None = None
    compile_cache: str | None = None
    """`cold`, `cached` or `partly cached`."""
    parameters: int | None = None
    loss: float | None = None
    """Of the last step."""
    composed: bool = False
    """Whether the step was composed from a few of its micro-batches."""
    noisy: bool = False
    speedup: float | None = None
    """The baseline's step time over this case's."""
    speedup_ci: Range | None = None
    median_speedup: float | None = None
    """The same without the costs that recur."""
    memory_ratio: float | None = None
    """The baseline's peak memory over this case's, for an imported result: it has no `baseline`."""
    alternation: str | None = None
    """`steps` when both sides were in memory together, else `blocks`."""
    baseline: "BenchResult | None" = None
    step_samples_ms: list[float] = []
    """Every timed step, in order."""
    data_wait_samples_ms: list[float] = []

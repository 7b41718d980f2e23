"""What a rank tells the coordinator while it is being timed. Times are in seconds."""

import msgspec

from steplab.core.layout_report import LayoutReport
from steplab.core.pipeline_plan import PipelinePlan

COMPOSED_FROM = 6
"""A step with many micro-batches is composed: a step of this many is timed, and the time of its
middle ones is extrapolated. The first and the last differ from the rest, so four are in the
middle."""


def composed_length(number: int) -> int:
    """The micro-batches in a shortened step. Every second step has one more, or else a cost of
    every third micro-batch would always fall in the same positions."""
    return COMPOSED_FROM + number % 2


class PreparedRank(msgspec.Struct, frozen=True, kw_only=True):
    """A rank that is ready for its first step."""

    parameters: int
    plan: PipelinePlan | None
    layout: LayoutReport
    idle_bytes: int
    queued_batches: int | None
    """How many batches the loader reads ahead. None without a loader."""
    ignores_size: bool
    """Whether the workload's batch is the same whatever number of samples is asked for."""


class TimedSteps(msgspec.Struct, frozen=True, kw_only=True):
    """One rank's report on a block: consecutive steps that all ranks began together."""

    ends: list[float]
    """When each step ended, since the block began."""
    waits: list[float]
    """Each step's wait for data."""
    middle_times: list[float]
    """For each step, the mean time of its micro-batches other than the first and the last."""
    tokens: float | None
    """The mean number of tokens in a micro-batch."""
    shapes_vary: bool
    loss: float
    skipped: int
    """Steps in which the loss scaler skipped the optimizer."""
    compiling: float
    """Time spent in the compiler."""
    graphs: int
    """How many graphs were compiled."""
    recordings: int = 0
    """How often a pipeline recorded the model's forward pass again."""
    cache: str | None = None
    """The state of Inductor's cache for all compiling so far: `cold`, `cached` or `partly
    cached`."""
    core_wait_s: float
    """Time spent ready to run but waiting for a core."""
    page_faults: int
    peak_bytes: int
    """The peak memory since the process's first step."""
    free_bytes: int
    """The device's free memory."""


class FlopCount(msgspec.Struct, frozen=True):
    """A rank's useful work in one micro-batch."""

    count: float
    notes: list[str]

"""What a rank tells the coordinator while it is being timed. Times are in seconds."""

import msgspec

from steplab.core.pipeline_plan import PipelinePlan

COMPOSED_FROM = 6
"""Micro-batches in a shortened step: the opening one, four like all the rest, the closing one."""


def composed_length(number: int) -> int:
    """Every other step has one more, or a cost of every third micro-batch would always fall in the
    same places."""
    return COMPOSED_FROM + number % 2


class PreparedRank(msgspec.Struct, frozen=True, kw_only=True):
    """A rank that is ready for its first step."""

    parameters: int
    plan: PipelinePlan | None
    idle_bytes: int
    queued_batches: int | None
    """How many batches the loader reads ahead. None without a loader."""
    ignores_size: bool
    """Whether the workload's batch is the same whatever number of samples is asked for."""


class TimedSteps(msgspec.Struct, frozen=True, kw_only=True):
    """Consecutive steps, which all ranks began together."""

    ends: list[float]
    """When each step ended, since the block began."""
    waits: list[float]
    """Each step's wait for data."""
    middle_times: list[float]
    """Of each step, the mean time of the micro-batches that neither open nor close it."""
    tokens: float | None
    """The mean count in a micro-batch."""
    shapes_vary: bool
    loss: float
    skipped: int
    """Steps in which the loss scaler skipped the optimizer."""
    compiling: float
    graphs: int
    recordings: int = 0
    """How often a pipeline recorded the pass again."""
    cache: str | None = None
    """What all compiling so far met in Inductor's cache."""
    queued: float
    """Time spent ready to run but waiting for a core."""
    page_faults: int
    """Pages of memory that the kernel had to hand out."""
    peak_bytes: int
    """Since the first step."""
    free_bytes: int
    """What the device has left for others."""


class FlopCount(msgspec.Struct, frozen=True):
    """A rank's useful work in one micro-batch."""

    count: float
    notes: list[str]

"""What the analysis of profiler traces finds: the JSON output and the stored form.

Times are in microseconds. "The device" is the GPU or, in a trace without device events, the
threads that run operators.
"""

from typing import Literal

import msgspec

from steplab.sim.hardware.overheads import Overheads

PHASES = ("data", "forward", "backward", "optimizer", "other")
IDLE_CAUSES = ("host", "data", "sync", "rank", "queue")
"""`queue` is a gap before work that the host had already launched."""
REST = "(other)"
"""The name of the row that sums what a table leaves out."""
UNLINKED = "(launch not recorded)"
NO_OPERATOR = "(no operator)"
WHOLE_FILE = range(0)
"""The choice of steps that ignores the steps' marks."""

Kind = Literal["compute", "comm", "memory"]


class TraceRecord(msgspec.Struct, frozen=True, kw_only=True):
    pass


class PhaseTime(TraceRecord, frozen=True, kw_only=True):
    host_us: float
    """The host's time in the phase. The phases add up to the breakdown's `host_us`."""
    device_us: float
    """The share of the device's busy time that goes to work launched in the phase."""
    idle_us: float = 0.0
    """The device's idle time while the host is in the phase."""


class TimeBreakdown(TraceRecord, frozen=True, kw_only=True):
    """A stretch of time: wall = compute + exposed_comm + exposed_memory + idle."""

    wall_us: float
    host_us: float
    """The same stretch on the host, which may run ahead of the device."""
    compute_us: float
    comm_us: float
    memory_us: float
    overlap_us: float
    exposed_comm_us: float
    """Communication with no compute beside it."""
    exposed_memory_us: float
    """Copies and fills with neither compute nor communication beside them."""
    idle_us: float
    idle_causes_us: dict[str, float]
    """By IDLE_CAUSES; adds up to `idle_us`. Without a GPU, `host` is Python between operators."""
    phases: dict[str, PhaseTime]
    """By PHASES."""


class TracedStep(TraceRecord, frozen=True, kw_only=True):
    number: int
    """The N of ProfilerStep#N."""
    start_us: float
    """On the device, since the rank's first event."""
    time: TimeBreakdown


class TopKernel(TraceRecord, frozen=True, kw_only=True):
    name: str
    total_us: float


class KernelTime(TraceRecord, frozen=True, kw_only=True):
    name: str
    kind: Kind
    calls: int
    total_us: float
    wall_us: float
    """Its share of the busy time. Concurrent work splits an instant, and compute comes first."""
    operator: str
    """The operator that launched most of its time."""


class OperatorTime(TraceRecord, frozen=True, kw_only=True):
    """An operator's own work: the kernels that it launched or, without a GPU, its self time."""

    name: str
    calls: int
    total_us: float
    wall_us: float
    """As for kernels. Over a rank's operators it adds up to wall less idle."""
    host_us: float
    """Self time on the host."""
    shapes: str | None = None
    """The inputs' dimensions, in the table by shape."""
    dtype: str | None = None
    flops_per_s: float | None = None
    bytes_per_s: float | None = None
    of_peak_flops: float | None = None
    """A fraction. None when the rate or the peak is unknown."""
    of_peak_bytes: float | None = None


class DevicePeaks(TraceRecord, frozen=True, kw_only=True):
    """What one device can do at most."""

    flops_per_s: dict[str, float] = {}
    """By `fp32`, `tf32`, `half` and, where it is slower than that, `bf16`. Float32 takes `tf32`
    unless its kernel's name rules it out."""
    bytes_per_s: float | None = None


class TimelineLane(TraceRecord, frozen=True, kw_only=True):
    """A row of the timeline, as columns. Slices do not overlap, and tiny ones are merged."""

    name: str
    kind: Literal["steps", "phases", "host", "compute", "comm", "memory", "idle"]
    starts_us: list[float]
    """Since the first event of any rank, with the ranks' clocks aligned."""
    durations_us: list[float]
    labels: list[int]
    """Indexes into `names`. A merged slice has the name of its longest part."""
    counts: list[int]
    """How many events each slice stands for."""
    names: list[str]


class HostDelay(TraceRecord, frozen=True, kw_only=True):
    """What the host does while the GPU waits for it, over the selected steps."""

    paused_us: float = 0.0
    """In gaps of 50 ms or more, which no overhead of launching explains."""
    outside_us: float = 0.0
    """In no operator or runtime call."""
    operators_us: dict[str, float] = {}
    """By top-level operator or runtime call: the largest few."""


class RankAnalysis(TraceRecord, frozen=True, kw_only=True):
    """One trace. The figures down to `top_kernels` cover device events of the whole file."""

    rank: int
    span_us: float
    idle_us: float
    compute_us: float
    non_compute_us: float
    comm_us: float
    overlap_us: float
    top_kernels: list[TopKernel]
    source: str
    cpu_only: bool
    """The figures above are then zero, and all that follows is about the CPU."""
    partial: bool = False
    """The file has no kernels although the run had, or may have had: idle time then says little."""
    device: str | None
    peaks: DevicePeaks
    device_events: int
    unlinked_events: int
    """Device events whose launch is not in the file."""
    whole: TimeBreakdown
    """From the file's first event to its last, on the host or the device."""
    steps: list[TracedStep]
    selected_steps: list[int]
    """What everything below covers. Empty when that is the whole file."""
    selected: TimeBreakdown
    """A total, like the tables below: divide by `step_count` for one step."""
    operators: list[OperatorTime]
    shapes: list[OperatorTime]
    kernels: list[KernelTime]
    host_delay: HostDelay = HostDelay()
    lanes: list[TimelineLane] = []

    @property
    def step_count(self) -> int:
        return len(self.selected_steps) or 1


class MatchedCollective(TraceRecord, frozen=True, kw_only=True):
    """One exchange, matched between ranks. The lists follow `ranks`."""

    name: str
    step: int | None
    bytes: int | None
    ranks: list[int]
    last_rank: int
    """The last to arrive."""
    transfer_us: float
    """From that arrival until the first rank is done."""
    waits_us: list[float]
    durations_us: list[float]


class RankWait(TraceRecord, frozen=True, kw_only=True):
    """One rank's totals over the matched collectives."""

    rank: int
    clock_offset_us: float
    """What was subtracted from its times to align them with the others'."""
    wait_us: float
    exposed_wait_us: float
    """Waiting with no compute beside it."""
    transfer_us: float
    caused_us: float
    """The exposed waiting of the others, on average, while this rank had not arrived."""
    times_last: int


class Straggler(TraceRecord, frozen=True, kw_only=True):
    rank: int
    cost_us: float
    """Per step."""
    cause: str
    """Where it spends more than the others: `compute`, `memory` or one of IDLE_CAUSES.

    In a single step it may be `start`: it began the step late.
    """
    excess_us: float
    """How much more, per step."""


class CriticalPathSegment(TraceRecord, frozen=True, kw_only=True):
    """A stretch of the critical path on one rank."""

    rank: int
    start_us: float
    duration_us: float
    until: str
    """The collective at which the path leaves the rank, or `end`."""


class CriticalPath(TraceRecord, frozen=True, kw_only=True):
    total_us: float
    by_rank_us: dict[int, float]
    by_kind_us: dict[str, float]
    """By `compute`, `comm`, `memory` and IDLE_CAUSES."""
    legs: list[CriticalPathSegment]
    """In order; only the longest, where there are many."""


class RankComparison(TraceRecord, frozen=True, kw_only=True):
    """The ranks compared, over the selected steps."""

    world_size: int | None
    matched: int
    unmatched: int
    """Calls for which the given ranks show no partner."""
    collectives: list[MatchedCollective]
    """In order; only those with the longest waits, where there are many."""
    waits: list[RankWait]
    straggler: Straggler | None
    critical_path: CriticalPath | None


class TraceFinding(TraceRecord, frozen=True, kw_only=True):
    kind: str
    """An idle cause, or straggler, waiting, comm, memory, optimizer, operator, kernel, uneven."""
    text: str
    advice: str
    stake_us: float
    """Per step, or in the whole file when no steps are selected."""
    share: float
    """The same as a fraction of that time."""
    rank: int | None = None


class Analysis(TraceRecord, frozen=True, kw_only=True):
    findings: list[TraceFinding]
    ranks: list[RankAnalysis]
    across: RankComparison | None
    """None for a single trace."""
    overheads: Overheads
    """Pooled over the ranks."""
    notes: list[str] = []
    """What limits the figures, such as missing launches."""
    comm_pattern: str | None = None
    """What the user named as communication."""


class TraceDigest(TraceRecord, frozen=True, kw_only=True):
    """The few kB of an analysis that a diff needs: one step, as the mean over the ranks."""

    step_us: float
    steps: int
    """How many were averaged. 0 when the figures are the whole file's."""
    cpu_only: bool
    idle_us: dict[str, float]
    operators_us: dict[str, float]
    """With `idle_us`, adds up to `step_us`. So do the kernels, where there is a GPU."""
    kernels_us: dict[str, float]
    phases_us: dict[str, float]
    """On the host."""


class TimeChange(TraceRecord, frozen=True, kw_only=True):
    kind: Literal["idle", "operator", "kernel", "phase"]
    name: str
    before_us: float
    after_us: float
    change_us: float


class Diff(TraceRecord, frozen=True, kw_only=True):
    """From the other analysis (before) to this one (after), per step, largest change first."""

    before_us: float
    after_us: float
    change_us: float
    parts: list[TimeChange]
    """Operators and idle causes. They add up to `change_us`."""
    kernels: list[TimeChange]
    """The operators' part again, by kernel."""
    phases: list[TimeChange]
    summary: str
    notes: list[str] = []

"""What changed in a history, why, and whether somebody has accepted it."""

import msgspec

from steplab.core.environment import Hardware
from steplab.trace import result as traces

Growth = traces.TimeChange
"""An operator, or a cause of idle time, before and after."""

METRICS = {"time": "ms", "speedup": "×", "memory": "MB", "compile": "s"}
"""With their units. `status` is the metric of a case that fails, recovers or vanishes."""


class Commit(msgspec.Struct, frozen=True):
    id: str
    subject: str


class Explanation(msgspec.Struct, frozen=True, kw_only=True):
    """What differs between the last night at the old level and the first at the new."""

    commit_before: str | None = None
    commit_after: str | None = None
    commits: list[Commit] = []
    """The newest first, and at most 50. Empty where the repository is not at hand."""
    commit_count: int = 0
    versions: dict[str, tuple[str | None, str | None]] = {}
    """Each package that differs: before and after."""
    flags: dict[str, tuple[str | None, str | None]] = {}
    operators: list[Growth] = []
    """Those that grew by more than the machine's speed explains, the most first."""
    notes: list[str] = []


class Acknowledgement(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    note: str
    time: str
    kind: str
    """Of the history; with the next three, it finds the change again when its id has moved."""
    hardware: Hardware
    series: str
    run: str
    metric: str
    ratio: float | None = None
    """The size that was accepted. A much larger one is not."""
    status: str | None = None
    end_run: str | None = None
    """Where the drift that was accepted had got to."""


class HistoryChange(msgspec.Struct, frozen=True, kw_only=True):
    id: str
    """Short. The changes of one case on one night share it."""
    kind: str
    """`regression`, `improvement`, `fails`, `recovers` or `vanishes`."""
    metric: str
    """One of METRICS, or `status`."""
    series: str
    """The case's label."""
    workload: str
    case: int
    """Its row in the history."""
    index: int
    """The history's column of the first night at the new level."""
    run: str
    time: str
    """That night's start."""
    previous_run: str | None
    """The last night at the old level. None for a case that has failed from the start."""
    end_index: int | None = None
    end_run: str | None = None
    end_time: str | None = None
    """Of a drift: the first night at the new level, or the latest if the figure still moves.
    `index`, `run` and `time` are then of the first night that had left the old level."""
    before: float | None = None
    after: float | None = None
    """The levels, in the metric's unit."""
    ratio: float | None = None
    """After over before; for times, with the machine's own change taken out where that is known."""
    status_before: str | None = None
    status_after: str | None = None
    reason: str | None = None
    """What the failing case said."""
    nights: int = 1
    """How many of the case's nights have passed since, that one included."""
    open: bool = False
    """Whether it is a regression or a failure that is not fixed, of a case that is still run."""
    confirmed: bool | None = None
    """Whether new processes showed it too. None if it was not measured again."""
    acknowledged: Acknowledgement | None = None
    failing: bool = False
    """Whether it fails the job: open, and not acknowledged."""
    text: str = ""
    """The change in a few words, without the case's name."""
    explanation: Explanation | None = None
    """Of a regression or a failure."""

    @property
    def last_index(self) -> int:
        return self.index if self.end_index is None else self.end_index

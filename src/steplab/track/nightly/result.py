"""What a night found out about one case."""

from typing import ClassVar

import msgspec

from steplab.bench import BenchResult
from steplab.check import CheckResult
from steplab.core.result import Range, Result
from steplab.trace import ProfileResult


class Retest(msgspec.Struct, frozen=True, kw_only=True):
    """A fresh alarm, measured again in new processes."""

    metric: str
    """`time`, `speedup`, `memory`, `compile`, or `status` for a new failure."""
    since: str
    """The first run at the new level."""
    confirmed: bool
    values: list[float] = []
    """The first measurement, then the further ones."""
    unsettled: bool = False
    """Whether too few further measurements succeeded to confirm or to refute it."""

    @property
    def stands(self) -> bool:
        return self.confirmed or self.unsettled


class NightlyResult(Result, kw_only=True):
    """Its status is that of the check, unless the timing then failed."""

    _names_baseline: ClassVar[bool] = False  # it is always eager
    _has_history: ClassVar[bool] = True

    suite: str | None = None
    checked: bool = False
    """Whether the check compared the case and found it right. No speed-up counts without."""
    resolution: float | None = None
    step_ms: float | None = None
    step_ci_ms: Range | None = None
    samples_per_s: float | None = None
    control_ms: float | None = None
    """A fixed piece of work, timed in turns with the case: how fast the machine was."""
    waited: float | None = None
    """The share of the timed steps that was spent waiting for a core."""
    speedup: float | None = None
    """Eager's step time over this case's, by alternation. An eager case has none."""
    speedup_ci: Range | None = None
    peak_memory_mb: float | None = None
    memory_ratio: float | None = None
    """Eager's peak memory over this case's: above 1, compiling saves memory."""
    compile_s: float | None = None
    compile_cache: str | None = None
    """`cold`, `cached` or `partly cached`."""
    graphs: int | None = None
    graph_breaks: int | None = None
    captured: float | None = None
    """The share of the forward pass's operators that are inside a graph."""
    retests: list[Retest] = []
    check: CheckResult | None = None
    bench: BenchResult | None = None
    profile: ProfileResult | None = None
    """Its `digest` stays when its traces are pruned."""

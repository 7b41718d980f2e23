"""What came of a case. These records are the JSON output and the stored form alike.

A field may be added, with a default. None may be removed or change its meaning.
Times are in the unit that ends their name; a megabyte is 10**6 bytes.
"""

from collections.abc import Sequence
from typing import Any, Self

import msgspec

from steplab.spec.case import Case
from steplab.spec.environment import Host
from steplab.spec.findings import CheckFinding
from steplab.spec.pipeline import Plan
from steplab.spec.prediction import Breakdown, OperatorCost
from steplab.spec.setup import Setup
from steplab.spec.traces import Analysis, Digest
from steplab.spec.validation import Validation

Range = tuple[float, float]


class Result(msgspec.Struct, kw_only=True):
    workload: str
    setup: Setup
    arg: dict[str, Any] = {}
    size: str = "full"
    against: dict[str, Any] = {}
    """The keys in which the case's baseline differs from it."""
    status: str
    reason: str | None = None
    """Why the status is not `ok`, in one message."""
    detail: str | None = None
    """The traceback, or for a hang the stacks."""
    notes: list[str] = []
    """What to know before trusting the figures."""
    log: str | None = None
    """The file with the workload's own output, within the store."""
    plan: Plan | None = None
    """The pipeline's stages and schedule, when `pp` is above 1."""
    ran_on: list[Host] = []
    """Empty for a case that never started, and for a prediction."""
    disrupted: bool = False
    """Whether it failed for a cause outside the case, so that `--resume` runs it again."""

    @classmethod
    def of(cls, case: Case, status: str, **fields: Any) -> Self:
        return cls(
            workload=case.workload,
            setup=case.setup,
            arg=case.arg,
            size=case.size,
            against=case.against,
            status=status,
            **fields,
        )

    def case(self) -> Case:
        """The case, with its setup as it was resolved."""
        return Case(
            workload=self.workload,
            setup=self.setup,
            arg=self.arg,
            size=self.size,
            against=self.against,
        )

    @property
    def ok(self) -> bool:
        return self.status == "ok"

    def adopt(self, plan: Plan | None) -> None:
        """Takes a pipeline's plan, and with it the setup keys that were left to the planner."""
        self.plan = plan
        if plan is not None:
            self.setup = self.setup.following(plan)

    def to_dict(self) -> dict[str, Any]:
        """The result as `--json` prints it."""
        return msgspec.to_builtins(self)


class BenchResult(Result, kw_only=True):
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
    digest: Digest | None = None
    """What a diff with another profile needs."""


class PredictResult(Result, kw_only=True):
    hardware: str | None = None
    """The profile as it was named. None for this machine."""
    step_ms: float | None = None
    step_range_ms: Range | None = None
    """Where 9 of 10 measured steps lay, in the validation of this kind of case."""
    range_basis: str | None = None
    """Which validation that is."""
    samples_per_s: float | None = None
    tokens_per_s: float | None = None
    flops_per_s: float | None = None
    utilisation: float | None = None
    peak_memory_mb: float | None = None
    """The largest rank's: allocated memory on a GPU, resident memory on a CPU."""
    rank_memory_mb: list[float] = []
    """One figure for all replicas, else one for each stage or shard."""
    memory_limit_mb: float | None = None
    fits: bool | None = None
    parameters: int | None = None
    active_ms: float | None = None
    """The mean rank's time in operators, without communication."""
    fallback_share: float | None = None
    """The part of `active_ms` that rests on a fallback model."""
    breakdown: Breakdown | None = None
    operators: list[OperatorCost] = []
    """With `explain`."""
    validation: Validation | None = None
    """With `validate`."""

    @classmethod
    def of(cls, case: Case, status: str, **fields: Any) -> Self:
        return super().of(case, status, hardware=case.hardware, **fields)


class PlanResult(PredictResult, kw_only=True):
    """One of a plan's candidates. If it is predicted not to fit, its status is `oom`."""

    place: int | None = None
    """In the ranking, from 1. None for one that was dropped."""
    recommended: bool = False
    command: str | None = None
    """It times this very setup."""
    confirmed: bool | None = None
    """Whether it passed its check and was timed. None if it was not run."""
    measured_ms: float | None = None
    measured_memory_mb: float | None = None
    speedup: float | None = None
    """By alternation with the first confirmed candidate, which has none itself."""
    speedup_ci: Range | None = None


class Ranking(msgspec.Struct, frozen=True):
    """What `plan` found. It is true only when the command would exit with 0."""

    run: str
    results: list[PlanResult]
    """The best first."""
    dropped: list[PlanResult]
    """Those that do not fit, cannot run, or failed when they were run."""

    @classmethod
    def of(cls, run: str, candidates: Sequence[Result]) -> Self:
        own = [each for each in candidates if isinstance(each, PlanResult)]
        return cls(run, [each for each in own if each.ok], [each for each in own if not each.ok])

    @property
    def best(self) -> PlanResult | None:
        return next((each for each in self.results if each.recommended), None)

    @property
    def nearest(self) -> PlanResult | None:
        """When nothing fits, the candidate that lacks least."""
        if any(each.fits for each in (*self.results, *self.dropped)):
            return None
        sized = [each for each in self.dropped if each.fits is False]
        return min(
            sized, key=lambda r: (r.peak_memory_mb or 0) - (r.memory_limit_mb or 0), default=None
        )

    def __bool__(self) -> bool:
        return self.best is not None and all(each.status != "wrong" for each in self.dropped)

    def to_dict(self) -> dict[str, Any]:
        """The ranking as `--json` prints it."""
        best = self.best
        head = {"run": self.run, "command": best.command if best else None, "best": best}
        return msgspec.to_builtins(head | msgspec.structs.asdict(self) | {"nearest": self.nearest})


class Difference(msgspec.Struct, frozen=True, kw_only=True):
    """One tensor against the reference. Figures are relative to the reference's norm."""

    kind: str
    """`loss`, `output`, `gradient`, `buffer`, or `update` for a weight's change in a step."""
    name: str
    step: int
    error: float | None
    """None where the reference is zero, or the tensor is missing or not finite."""
    tolerance: float | None
    what: str
    """The difference in words."""


class Compilation(msgspec.Struct, frozen=True, kw_only=True):
    graphs: int
    graph_breaks: int
    break_reasons: dict[str, int] = {}
    captured: float | None = None
    """The share of the forward pass's operators that are inside a graph."""
    compile_s: float
    cache: str
    """`cold`, `cached` or `partly cached`."""
    recompiles: int | None = None
    """Graphs compiled anew for the second shape."""


class CheckResult(Result, kw_only=True):
    resolution: float | None = None
    """The smallest relative error in any one gradient that would have been caught."""
    findings: list[CheckFinding] = []
    """Empty for a healthy step."""
    error: float | None = None
    """The median gradient's relative distance from the reference."""
    noise: float | None = None
    """The same for plain eager PyTorch in this precision."""
    tensors: int | None = None
    """How many tensors were compared in each step."""
    reference: str | None = None
    """`fp64`, or `fp32` for a model too large for that."""
    rule: str = "steplab"
    dropout: str | None = None
    """`matched`, `off`, or `none` when the model draws no random numbers."""
    deterministic: bool | None = None
    sharpened: list[str] = []
    """The further means that were used: `fp64`, `frozen-norms`, `no-clipping`."""
    worst: list[Difference] = []
    origin: str | None = None
    """The module where the difference starts."""
    reproduce: str | None = None
    """A command that checks this case again."""
    compilation: Compilation | None = None
    peak_memory_mb: float | None = None
    """Of the checked setup's first step, compiling included."""

    @property
    def other_findings(self) -> list[CheckFinding]:
        """The findings that `reason` does not already give."""
        return [each for each in self.findings if each.message not in (self.reason or "")]

    def __bool__(self) -> bool:
        """True only when the case was compared and found right, for `assert steplab.check(...)`."""
        return self.ok

    def __str__(self) -> str:
        seen = f" to a resolution of {self.resolution:.2g}" if self.ok and self.resolution else ""
        lines = [f"{self.workload}: {self.status}{seen}", self.reason]
        lines += [f"  {each.kind} {each.name}: {each.what}" for each in self.worst]
        lines += map(str, self.other_findings)
        lines += [*self.notes, self.reproduce and f"reproduce: {self.reproduce}", self.detail]
        return "\n".join(filter(None, lines))

    def __repr__(self) -> str:
        return f"<{self.status}: {self.reason or self.workload}>"

    def require(self) -> Self:
        """Raises AssertionError with the whole story unless the status is `ok`."""
        __tracebackhide__ = True
        if not self.ok:
            raise AssertionError(str(self))
        return self


class CheckResults(list[CheckResult]):
    """Several results. Unlike a plain list it is true only when the command would exit with 0."""

    def __bool__(self) -> bool:
        return succeeded(self)

    def require(self) -> Self:
        """Raises AssertionError with the story of each case that did not pass."""
        __tracebackhide__ = True
        if not self:
            failed = [result for result in self if result.status != "skipped" and not result.ok]
            raise AssertionError("\n\n".join(map(str, failed)) or "no case ran")
        return self


def succeeded(results: Sequence[Result]) -> bool:
    """Whether every case is `ok` or `skipped`, and at least one ran."""
    return {result.status for result in results} - {"skipped"} == {"ok"}

"""What `check` does to one task."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress

from msgspec.structs import replace

from steplab.check import messages
from steplab.check.audits import add_audits
from steplab.check.findings import DIFFERS, PRECISION_BIAS, CheckFinding, percent
from steplab.check.measurements import Variant
from steplab.check.pytorch_verdict import judge_as_pytorch
from steplab.check.resolution import FINE_ENOUGH, TOO_COARSE, Resolution, resolution_of
from steplab.check.result import CheckResult
from steplab.check.trials import TrialRunner, VariantComparison
from steplab.check.worker_starts import WorkerStarter
from steplab.core import secrets
from steplab.core.controls import Controls
from steplab.core.errors import CaseFailed
from steplab.run.command import CaseCommandSpec, TaskWorkers
from steplab.run.tasks import Task

_WAYS_FORWARD = (
    "try --reference fp32, --steps 1, a smaller --batch, or fewer layers (--arg layers=2)"
)


def examine(task: Task, workers: TaskWorkers) -> CheckResult:
    case, controls = task.case, workers.controls
    result = CheckResult.of(secrets.public(case), "ok", rule=controls.rule)
    starter = WorkerStarter(workers)
    try:
        with closing(starter.trial_runner(case)) as trial_runner:
            examination = _Examination(trial_runner, task, controls, result)
            examination.run()
        if result.ok and examination.clipped:
            _check_unclipped(starter, task, controls, result)
        add_audits(result, trial_runner.audits or [], controls)
    except CaseFailed as failure:
        if failure.status != "oom":
            raise
        raise CaseFailed("oom", f"{failure.reason}; {_WAYS_FORWARD}", failure.detail) from None
    if not result.ok:
        is_object = case.workload in workers.objects
        result.reproduce = messages.reproduce(
            replace(secrets.public(case), setup=result.setup), controls, is_object
        )
    return result


def _check_unclipped(
    starter: WorkerStarter, task: Task, controls: Controls, result: CheckResult
) -> None:
    """Clipping divides out a factor that all gradients share, until they fall below its limit."""
    case = replace(task.case, setup=replace(task.case.setup, clip_norm=None))
    other = CheckResult.of(secrets.public(case), "ok")
    result.sharpened.append("no-clipping")
    try:
        with closing(starter.trial_runner(case)) as trial_runner:
            trial_runner.audits = []
            _Examination(trial_runner, dataclasses.replace(task, case=case), controls, other).run()
    except CaseFailed as failure:
        other.status, other.reason = "inconclusive", failure.reason
    if other.ok:
        result.resolution = max(result.resolution or 0, other.resolution or 0)
        return
    result.status, result.reason = other.status, f"without clipping, {other.reason}"
    result.resolution, result.worst, result.origin = other.resolution, other.worst, other.origin
    result.findings = [replace(each, message=result.reason) for each in other.findings]


class _Examination:
    """Fills in the result."""

    def __init__(
        self, trial_runner: TrialRunner, task: Task, controls: Controls, result: CheckResult
    ) -> None:
        self.trial_runner, self._task, self._controls, self._result = (
            trial_runner,
            task,
            controls,
            result,
        )
        self._setup, self._subject = task.case.setup, trial_runner.subject
        self._kind = "gradient"
        self.clipped = False
        """Whether clipping scaled a step's gradients down."""

    def run(self) -> None:
        trial_runner, result = self.trial_runner, self._result
        result.reference = self._subject.reference
        result.notes += self._limits()
        if result.rule == "pytorch":
            judge_as_pytorch(trial_runner, self._task.tolerance, result)
        else:
            first = trial_runner.comparison(Variant())
            self.clipped = _reaches(first, self._setup.clip_norm)
            self._conclude(self._looks(first))
        self._read_costs()
        self._count_captured()

    def _looks(self, first: VariantComparison) -> list[VariantComparison]:
        """The first look that can be trusted, then whatever sharpens it."""
        if self._setup.mode == "infer":
            has_outputs = any(reading.kind == "output" for reading in first.trial.readings)
            self._kind = "output" if has_outputs else "loss"
        self._result.dropout = "matched" if first.trial.random else "none"
        if first.unmatched and (wide := self._fault_with_dropout()):
            self._result.sharpened.append("fp64")
            return [wide]
        if first.unmatched or not (first.trial.replayed or first.faults):
            self._result.dropout = "off"
            self._result.notes.append(
                "dropout is off on both sides: its masks could not be matched"
                if first.unmatched
                else "fp64 cannot replay a kernel's own dropout, so the step was compared with "
                "plain eager, and then with fp64 without dropout"
            )
            first = self.trial_runner.comparison(Variant(no_dropout=True))
        comparisons = [first]
        for name, variant in self._further_means(first.variant):
            if any(
                comparison.faults or comparison.unmatched for comparison in comparisons
            ) or self._is_sharp(comparisons):
                break
            try:
                comparison = self.trial_runner.comparison(variant)
            except CaseFailed as failure:
                self._result.notes.append(
                    f"could not sharpen the check by {name}: {failure.status}"
                )
                continue
            if not comparison.unmatched:
                comparisons.append(comparison)
                self._result.sharpened.append(name)
        return comparisons

    def _fault_with_dropout(self) -> VariantComparison | None:
        """A coarse loss may not tell other masks from a wrong backward pass. One in fp64 does."""
        if self._setup.precision != "fp32" and self._subject.reference == "fp64":
            with suppress(CaseFailed):
                if (comparison := self.trial_runner.comparison(Variant(fp64=True))).faults:
                    return comparison
        return None

    def _further_means(self, base: Variant) -> Iterator[tuple[str, Variant]]:
        base = replace(base, reroll=0)
        if self._subject.reference == "fp64":
            yield "fp64", replace(base, fp64=True)
        if self._subject.has_batch_norm and self._setup.mode != "infer":
            yield "frozen-norms", replace(base, frozen_norms=True)

    def _sight(self, comparisons: list[VariantComparison]) -> Resolution:
        return resolution_of(comparisons, self._setup.precision, self._kind)

    def _is_sharp(self, comparisons: list[VariantComparison]) -> bool:
        seen = self._sight(comparisons)
        return not seen.factors_only and (seen.resolution or 0) <= FINE_ENOUGH

    def _conclude(self, comparisons: list[VariantComparison]) -> None:
        result, first, last = self._result, comparisons[0], comparisons[-1]
        self._describe(first)
        if last.faults and not last.trial.replayed and all(each.shared for each in last.faults):
            result.status = "inconclusive"
            result.reason = "even without dropout, a kernel draws numbers that fp64 cannot replay"
            return
        if last.faults:
            self._convict(last)
            return
        if first.unmatched:
            result.status = "inconclusive"
            result.reason = (
                "the compiled model draws other random numbers than eager, even without dropout"
            )
            return
        seen = self._sight(comparisons)
        result.resolution = seen.resolution
        result.notes += messages.sight_notes(seen, self._kind, self._setup.precision)
        if doubt := self._doubt(comparisons, seen) or self._weigh_dismissed(comparisons):
            result.status, result.reason = "inconclusive", doubt
        elif not result.deterministic:
            result.notes.append(
                "the model is not deterministic; its own variation counted as noise"
            )

    def _weigh_dismissed(self, comparisons: list[VariantComparison]) -> str | None:
        """What was put down to chance is not claimed as resolved. If it is large, it is a doubt."""
        result = self._result
        found = [
            messages.difference(verdict)
            for comparison in comparisons
            for verdict in comparison.dismissed
        ]
        if not (top := max(found, key=lambda each: each.error or 0, default=None)):
            return None
        if (top.error or 0) >= TOO_COARSE:
            return messages.once(top)
        result.notes.append(messages.once(top))
        if top.kind == self._kind:
            result.resolution = max(result.resolution or 0, top.error or 0)
        return None

    def _describe(self, comparison: VariantComparison) -> None:
        result = self._result
        result.deterministic = comparison.trial.repeatable
        result.tensors = sum(reading.step == 1 for reading in comparison.trial.readings)
        judged = [
            v.reading
            for v in comparison.verdicts
            if v.reading.kind == self._kind and not v.negligible
        ]
        if judged := [reading for reading in judged if reading.noise_runs and not reading.defect]:
            result.error = statistics.median(r.error.size / r.scale for r in judged)
            result.noise = statistics.median(r.noise_runs[0].size / r.scale for r in judged)
            result.resolution = self._sight([comparison]).resolution

    def _convict(self, comparison: VariantComparison) -> None:
        result = self._result
        result.status, result.worst = "wrong", messages.worst(comparison.faults)
        result.origin = self._origin(comparison)
        result.reason = messages.summary(comparison.faults, result.origin)
        kind = DIFFERS
        if messages.first_fault(comparison.faults).shared:
            kind, result.reason = (
                PRECISION_BIAS,
                messages.bias(result.reason, self._setup.precision),
            )
            result.resolution = None  # the noise runs share the fault, so they measure no noise
        result.findings.append(CheckFinding(kind, "error", result.reason))
        if result.sharpened:
            result.resolution = None  # that of the first look, which is not the one that saw it
            result.notes.append(f"the difference showed once sharpened by {result.sharpened[-1]}")
        if not comparison.trial.plain_finite:
            result.notes.append(f"plain eager PyTorch overflows in {self._setup.precision} too")

    def _origin(self, comparison: VariantComparison) -> str | None:
        """In the forward pass if the difference is there, else where backward first meets it."""
        step = min(verdict.reading.step for verdict in comparison.faults)
        earliest = [
            verdict.reading for verdict in comparison.faults if verdict.reading.step == step
        ]
        if (
            step == 1
            and self._setup.pp == 1
            and any(reading.kind in ("loss", "output") for reading in earliest)
        ):
            with suppress(CaseFailed):  # the verdict stands, whatever hooks do to the compiler
                if (module := self.trial_runner.first_wrong_module(comparison.variant)) is not None:
                    return module or "the model's own forward"
        named = [reading for reading in earliest if reading.kind not in ("loss", "output")]
        if not named:
            return "the loss"
        return named[0].module or "the model's own parameters"

    def _doubt(self, comparisons: list[VariantComparison], seen: Resolution) -> str | None:
        if fluke := next(
            (comparison.fluke for comparison in comparisons if comparison.fluke), None
        ):
            return messages.once(messages.difference(fluke))
        if not seen.blind:
            return None
        if seen.resolution is None or len(seen.zero) > seen.seen:
            share = f"{len(seen.zero)} of {len(seen.zero) + seen.seen} {self._kind}s"
            return f"{share} are zero in the reference; try a larger batch, or more steps"
        precision = self._setup.precision
        if not comparisons[0].trial.repeatable:
            return "the model is not deterministic: plain runs from one seed differ too widely"
        if not comparisons[0].trial.plain_finite:
            return f"plain eager PyTorch overflows in {precision}, so noise cannot be measured"
        hidden = f"{percent(min(seen.resolution, 100))} in {self._kind} {seen.weakest}"
        advice = "a larger batch" if precision == "fp32" else "fp32, or a larger batch"
        return f"noise in {precision} would hide an error of {hidden}; try {advice}"

    def _limits(self) -> Iterator[str]:
        if self._subject.reference == "fp32":
            why = "" if self._controls.reference else ", because fp64 would not fit in memory"
            yield f"the reference is fp32{why}"
        if self._subject.micro_batches != self._setup.accum:
            yield f"steps of {self._subject.micro_batches} micro-batches stood in for longer ones"

    def _read_costs(self) -> None:
        costs = self.trial_runner.costs
        self._result.compilation = costs[0][0]
        self._result.peak_memory_mb = round(max(peak for _, peak, _ in costs) / 1e6, 1)
        self._result.adopt(costs[0][2])
        if costs[0][0] and not costs[0][0].graphs:
            self._result.notes.append("the compiler captured no graph, so it was eager that ran")

    def _count_captured(self) -> None:
        compilation = self._result.compilation
        if compilation and compilation.captured is None:
            with suppress(CaseFailed):  # a figure less, and the same verdict
                share = self.trial_runner.worker_group.call("captured")[0]
                self._result.compilation = replace(compilation, captured=share)


def _reaches(comparison: VariantComparison, clip_norm: float | None) -> bool:
    squares: dict[int, float] = defaultdict(float)
    for reading in comparison.trial.readings:
        squares[reading.step] += reading.scale**2 * (reading.kind == "gradient")
    return bool(clip_norm and max(squares.values()) ** 0.5 > 0.9 * clip_norm)


CHECK = CaseCommandSpec(
    "check", "steplab.check.worker.main:CheckWorker", examine, needs_own_cores=False
)

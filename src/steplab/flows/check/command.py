"""What `check` does to one task."""

import dataclasses
import statistics
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress

from msgspec.structs import replace

from steplab.flows.check import wording
from steplab.flows.check.audits import add_audits
from steplab.flows.check.inquiry import Inquiry, Look
from steplab.flows.check.parity import judge_as_pytorch
from steplab.flows.check.sight import BLIND, SHARP, Sight, sight
from steplab.flows.check.starter import Starter
from steplab.flows.command import Command, Workers
from steplab.flows.tasks import Task
from steplab.spec import secrets
from steplab.spec.controls import Controls
from steplab.spec.errors import CaseFailed
from steplab.spec.evidence import Variant
from steplab.spec.findings import DIFFERS, PRECISION_BIAS, CheckFinding, percent
from steplab.spec.results import CheckResult

_WAYS_FORWARD = (
    "try --reference fp32, --steps 1, a smaller --batch, or fewer layers (--arg layers=2)"
)


def examine(task: Task, workers: Workers) -> CheckResult:
    case, controls = task.case, workers.controls
    result = CheckResult.of(secrets.public(case), "ok", rule=controls.rule)
    starter = Starter(workers)
    try:
        with closing(starter.inquiry(case)) as inquiry:
            examination = _Examination(inquiry, task, controls, result)
            examination.run()
        if result.ok and examination.clipped:
            _check_unclipped(starter, task, controls, result)
        add_audits(result, inquiry.audits or [], controls)
    except CaseFailed as failure:
        if failure.status != "oom":
            raise
        raise CaseFailed("oom", f"{failure.reason}; {_WAYS_FORWARD}", failure.detail) from None
    if not result.ok:
        is_object = case.workload in workers.objects
        result.reproduce = wording.reproduce(
            replace(secrets.public(case), setup=result.setup), controls, is_object
        )
    return result


def _check_unclipped(starter: Starter, task: Task, controls: Controls, result: CheckResult) -> None:
    """Clipping divides out a factor that all gradients share, until they fall below its limit."""
    case = replace(task.case, setup=replace(task.case.setup, clip_norm=None))
    other = CheckResult.of(secrets.public(case), "ok")
    result.sharpened.append("no-clipping")
    try:
        with closing(starter.inquiry(case)) as inquiry:
            inquiry.audits = []
            _Examination(inquiry, dataclasses.replace(task, case=case), controls, other).run()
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
        self, inquiry: Inquiry, task: Task, controls: Controls, result: CheckResult
    ) -> None:
        self.inquiry, self._task, self._controls, self._result = inquiry, task, controls, result
        self._setup, self._subject = task.case.setup, inquiry.subject
        self._kind = "gradient"
        self.clipped = False
        """Whether clipping scaled a step's gradients down."""

    def run(self) -> None:
        inquiry, result = self.inquiry, self._result
        result.reference = self._subject.reference
        result.notes += self._limits()
        if result.rule == "pytorch":
            judge_as_pytorch(inquiry, self._task.tolerance, result)
        else:
            first = inquiry.look(Variant())
            self.clipped = _reaches(first, self._setup.clip_norm)
            self._conclude(self._looks(first))
        self._read_costs()
        self._count_captured()

    def _looks(self, first: Look) -> list[Look]:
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
            first = self.inquiry.look(Variant(no_dropout=True))
        looks = [first]
        for name, variant in self._further_means(first.variant):
            if any(look.faults or look.unmatched for look in looks) or self._is_sharp(looks):
                break
            try:
                look = self.inquiry.look(variant)
            except CaseFailed as failure:
                self._result.notes.append(
                    f"could not sharpen the check by {name}: {failure.status}"
                )
                continue
            if not look.unmatched:
                looks.append(look)
                self._result.sharpened.append(name)
        return looks

    def _fault_with_dropout(self) -> Look | None:
        """A coarse loss may not tell other masks from a wrong backward pass. One in fp64 does."""
        if self._setup.precision != "fp32" and self._subject.reference == "fp64":
            with suppress(CaseFailed):
                if (look := self.inquiry.look(Variant(fp64=True))).faults:
                    return look
        return None

    def _further_means(self, base: Variant) -> Iterator[tuple[str, Variant]]:
        base = replace(base, reroll=0)
        if self._subject.reference == "fp64":
            yield "fp64", replace(base, fp64=True)
        if self._subject.has_batch_norm and self._setup.mode != "infer":
            yield "frozen-norms", replace(base, frozen_norms=True)

    def _sight(self, looks: list[Look]) -> Sight:
        return sight(looks, self._setup.precision, self._kind)

    def _is_sharp(self, looks: list[Look]) -> bool:
        seen = self._sight(looks)
        return not seen.factors_only and (seen.resolution or 0) <= SHARP

    def _conclude(self, looks: list[Look]) -> None:
        result, first, last = self._result, looks[0], looks[-1]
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
        seen = self._sight(looks)
        result.resolution = seen.resolution
        result.notes += wording.sight_notes(seen, self._kind, self._setup.precision)
        if doubt := self._doubt(looks, seen) or self._weigh_dismissed(looks):
            result.status, result.reason = "inconclusive", doubt
        elif not result.deterministic:
            result.notes.append(
                "the model is not deterministic; its own variation counted as noise"
            )

    def _weigh_dismissed(self, looks: list[Look]) -> str | None:
        """What was put down to chance is not claimed as resolved. If it is large, it is a doubt."""
        result = self._result
        found = [wording.difference(verdict) for look in looks for verdict in look.dismissed]
        if not (top := max(found, key=lambda each: each.error or 0, default=None)):
            return None
        if (top.error or 0) >= BLIND:
            return wording.once(top)
        result.notes.append(wording.once(top))
        if top.kind == self._kind:
            result.resolution = max(result.resolution or 0, top.error or 0)
        return None

    def _describe(self, look: Look) -> None:
        result = self._result
        result.deterministic = look.trial.repeatable
        result.tensors = sum(reading.step == 1 for reading in look.trial.readings)
        judged = [
            v.reading for v in look.verdicts if v.reading.kind == self._kind and not v.negligible
        ]
        if judged := [reading for reading in judged if reading.honest and not reading.defect]:
            result.error = statistics.median(r.error.size / r.scale for r in judged)
            result.noise = statistics.median(r.honest[0].size / r.scale for r in judged)
            result.resolution = self._sight([look]).resolution

    def _convict(self, look: Look) -> None:
        result = self._result
        result.status, result.worst = "wrong", wording.worst(look.faults)
        result.origin = self._origin(look)
        result.reason = wording.summary(look.faults, result.origin)
        kind = DIFFERS
        if wording.first_fault(look.faults).shared:
            kind, result.reason = PRECISION_BIAS, wording.bias(result.reason, self._setup.precision)
            result.resolution = None  # the noise runs share the fault, so they measure no noise
        result.findings.append(CheckFinding(kind, "error", result.reason))
        if result.sharpened:
            result.resolution = None  # that of the first look, which is not the one that saw it
            result.notes.append(f"the difference showed once sharpened by {result.sharpened[-1]}")
        if not look.trial.plain_finite:
            result.notes.append(f"plain eager PyTorch overflows in {self._setup.precision} too")

    def _origin(self, look: Look) -> str | None:
        """In the forward pass if the difference is there, else where backward first meets it."""
        step = min(verdict.reading.step for verdict in look.faults)
        earliest = [verdict.reading for verdict in look.faults if verdict.reading.step == step]
        if (
            step == 1
            and self._setup.pp == 1
            and any(reading.kind in ("loss", "output") for reading in earliest)
        ):
            with suppress(CaseFailed):  # the verdict stands, whatever hooks do to the compiler
                if (module := self.inquiry.first_wrong_module(look.variant)) is not None:
                    return module or "the model's own forward"
        named = [reading for reading in earliest if reading.kind not in ("loss", "output")]
        if not named:
            return "the loss"
        return named[0].module or "the model's own parameters"

    def _doubt(self, looks: list[Look], seen: Sight) -> str | None:
        if fluke := next((look.fluke for look in looks if look.fluke), None):
            return wording.once(wording.difference(fluke))
        if not seen.blind:
            return None
        if seen.resolution is None or len(seen.zero) > seen.seen:
            share = f"{len(seen.zero)} of {len(seen.zero) + seen.seen} {self._kind}s"
            return f"{share} are zero in the reference; try a larger batch, or more steps"
        precision = self._setup.precision
        if not looks[0].trial.repeatable:
            return "the model is not deterministic: plain runs from one seed differ too widely"
        if not looks[0].trial.plain_finite:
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
        costs = self.inquiry.costs
        self._result.compilation = costs[0][0]
        self._result.peak_memory_mb = round(max(peak for _, peak, _ in costs) / 1e6, 1)
        self._result.adopt(costs[0][2])
        if costs[0][0] and not costs[0][0].graphs:
            self._result.notes.append("the compiler captured no graph, so it was eager that ran")

    def _count_captured(self) -> None:
        compilation = self._result.compilation
        if compilation and compilation.captured is None:
            with suppress(CaseFailed):  # a figure less, and the same verdict
                share = self.inquiry.team.call("captured")[0]
                self._result.compilation = replace(compilation, captured=share)


def _reaches(look: Look, clip_norm: float | None) -> bool:
    squares: dict[int, float] = defaultdict(float)
    for reading in look.trial.readings:
        squares[reading.step] += reading.scale**2 * (reading.kind == "gradient")
    return bool(clip_norm and max(squares.values()) ** 0.5 > 0.9 * clip_norm)


CHECK = Command("check", "steplab.jobs.check.job:Check", examine, needs_own_cores=False)

"""What `check` does to one task."""

import statistics
from collections.abc import Iterator
from contextlib import suppress

from msgspec.structs import replace

from steplab.flows.check import wording
from steplab.flows.check.inquiry import Inquiry, Look
from steplab.flows.check.parity import judge_as_pytorch
from steplab.flows.check.sight import SHARP, Sight, sight
from steplab.flows.sweep import Command, Workers
from steplab.flows.tasks import Task
from steplab.spec import secrets
from steplab.spec.errors import CaseFailed
from steplab.spec.evidence import Subject, Variant
from steplab.spec.results import CheckResult

_WAYS_FORWARD = (
    "try --reference fp32, --steps 1, a smaller --batch, or fewer layers (--arg layers=2)"
)


def examine(task: Task, workers: Workers) -> CheckResult:
    case, controls = task.case, workers.controls
    result = CheckResult.of(secrets.public(case), "ok", rule=controls.rule)
    try:
        with _Examination(task, workers, result) as examination:
            examination.run()
    except CaseFailed as failure:
        if failure.status != "oom":
            raise
        raise CaseFailed("oom", f"{failure.reason}; {_WAYS_FORWARD}", failure.detail) from None
    if not result.ok:
        is_object = case.workload in workers.objects
        result.reproduce = wording.reproduce(secrets.public(case), controls, is_object)
    return result


class _Examination:
    """Fills in the result. Its workers are started again if a further look has killed them."""

    def __init__(self, task: Task, workers: Workers, result: CheckResult) -> None:
        self._task, self._workers, self._result = task, workers, result
        self._setup = task.case.setup
        self._kind = "gradient"
        self._inquiry: Inquiry | None = None

    def __enter__(self) -> "_Examination":
        return self

    def __exit__(self, *_: object) -> None:
        if self._inquiry:
            self._inquiry.team.close()

    @property
    def inquiry(self) -> Inquiry:
        if self._inquiry is None or self._inquiry.team.closed:
            case, workers = self._task.case, self._workers
            self._inquiry = Inquiry(workers.start(case), self._setup)
            pickled = workers.objects.get(case.workload)
            self._subject: Subject = self._inquiry.team.call(
                "prepare", case, pickled, workers.controls
            )[0]
        return self._inquiry

    def run(self) -> None:
        inquiry, result = self.inquiry, self._result
        result.reference = self._subject.reference
        result.notes += self._limits()
        if result.rule == "pytorch":
            judge_as_pytorch(inquiry, self._task.tolerance, result)
            self._read_costs()
        else:
            first = inquiry.look(Variant())
            self._read_costs()
            self._conclude(self._looks(first))
        self._count_captured()

    def _looks(self, first: Look) -> list[Look]:
        """The first look that can be trusted, then whatever sharpens it."""
        if self._setup.mode == "infer":
            has_outputs = any(reading.kind == "output" for reading in first.trial.readings)
            self._kind = "output" if has_outputs else "loss"
        self._result.dropout = "matched" if first.trial.random else "none"
        if first.unmatched or (
            first.trial.random and not first.faults and _reference_strayed(first, self._kind)
        ):
            first = self.inquiry.look(Variant(no_dropout=True))
            self._result.dropout = "off"
            self._result.notes.append(
                "dropout is off on both sides: its masks could not be matched"
            )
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
        if doubt := self._doubt(looks, seen):
            result.status, result.reason = "inconclusive", doubt
        elif not result.deterministic:
            result.notes.append(
                "the model is not deterministic; its own variation counted as noise"
            )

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
        if result.sharpened:
            result.resolution = None  # that of the first look, which is not the one that saw it
            result.notes.append(f"the difference showed once sharpened by {result.sharpened[-1]}")
        if not look.trial.plain_finite:
            result.notes.append(f"plain eager PyTorch overflows in {self._setup.precision} too")

    def _origin(self, look: Look) -> str | None:
        """In the forward pass if the difference is there, else where backward first meets it."""
        step = min(verdict.reading.step for verdict in look.faults)
        earliest = [verdict.reading for verdict in look.faults if verdict.reading.step == step]
        if step == 1 and any(reading.kind in ("loss", "output") for reading in earliest):
            with suppress(CaseFailed):  # the verdict stands, whatever hooks do to the compiler
                if (module := self.inquiry.first_wrong_module(look.variant)) is not None:
                    return module or "the model's own forward"
        named = [reading for reading in earliest if reading.kind not in ("loss", "output")]
        if not named:
            return "the loss"
        return named[0].module or "the model's own parameters"

    def _doubt(self, looks: list[Look], seen: Sight) -> str | None:
        if fluke := next((look.fluke for look in looks if look.fluke), None):
            found = wording.difference(fluke)
            return f"{wording.label(found)} was {found.what} once, but not when tried again"
        if not seen.blind:
            return None
        if seen.resolution is None or len(seen.zero) > seen.seen:
            share = f"{len(seen.zero)} of {len(seen.zero) + seen.seen} {self._kind}s"
            return f"{share} are zero in the reference; try a larger batch"
        precision = self._setup.precision
        if not looks[0].trial.repeatable:
            return "the model is not deterministic: plain runs from one seed differ too widely"
        if not looks[0].trial.plain_finite:
            return f"plain eager PyTorch overflows in {precision}, so noise cannot be measured"
        hidden = f"{wording.percent(min(seen.resolution, 100))} in {self._kind} {seen.weakest}"
        advice = "a larger batch" if precision == "fp32" else "fp32, or a larger batch"
        return f"noise in {precision} would hide an error of {hidden}; try {advice}"

    def _limits(self) -> Iterator[str]:
        if self._subject.reference == "fp32":
            why = (
                "" if self._workers.controls.reference else ", because fp64 would not fit in memory"
            )
            yield f"the reference is fp32{why}"
        if self._subject.micro_batches != self._setup.accum:
            yield f"steps of {self._subject.micro_batches} micro-batches stood in for longer ones"

    def _read_costs(self) -> None:
        costs = self.inquiry.team.call("costs")
        self._result.compilation = costs[0][0]
        self._result.peak_memory_mb = round(max(peak for _, peak in costs) / 1e6, 1)
        if costs[0][0] and not costs[0][0].graphs:
            self._result.notes.append("the compiler captured no graph, so it was eager that ran")

    def _count_captured(self) -> None:
        compilation = self._result.compilation
        if compilation and compilation.captured is None:
            with suppress(CaseFailed):  # a figure less, and the same verdict
                share = self.inquiry.team.call("captured")[0]
                self._result.compilation = replace(compilation, captured=share)


def _reference_strayed(look: Look, kind: str) -> bool:
    """Whether plain eager is far from the reference though its own runs agree, which is what a
    fused kernel's dropout does: fp64 cannot replay it."""
    runs = [
        r.honest for r in look.trial.readings if r.kind == kind and r.scale and len(r.honest) > 1
    ]
    alike = [
        honest for honest in runs if abs(honest[1].size - honest[0].size) < 0.01 * honest[0].size
    ]
    return look.trial.repeatable and len(alike) > len(runs) / 2


CHECK = Command("check", "steplab.jobs.check.job:Check", examine, needs_own_cores=False)

"""The `check` command: starts a case's workers, and takes the case through each stage.

`variant_search` chooses which comparisons to make, `conclusion` turns them into a status, and
`workload_results` adds what the tests of the workload itself found.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing, suppress

from msgspec.structs import replace

from steplab.check import messages
from steplab.check.against.command import check_against
from steplab.check.conclusion import CheckConclusion
from steplab.check.measurements import ModelFacts, Variant
from steplab.check.pytorch_verdict import judge_as_pytorch
from steplab.check.result import CheckResult
from steplab.check.script.command import check_script
from steplab.check.trials import VariantComparison
from steplab.check.variant_search import VariantSearch
from steplab.check.workload_results import add_workload_results
from steplab.check.workload_trials import WorkerStarter, WorkloadTrials
from steplab.core import secrets
from steplab.core.controls import Controls
from steplab.core.errors import CaseFailed
from steplab.core.setup import Setup
from steplab.run.command import CaseCommandSpec, TaskWorkers
from steplab.run.tasks import Task


def check_task(task: Task, workers: TaskWorkers) -> CheckResult:
    if task.baseline:
        return check_against(task, workers)
    return check_script(task, workers) if task.case.script else _check_workload(task, workers)


def _check_workload(task: Task, workers: TaskWorkers) -> CheckResult:
    case, controls = task.case, workers.controls
    result = CheckResult.of(secrets.public(case), "ok", rule=controls.rule)
    starter = WorkerStarter(workers)
    try:
        with closing(WorkloadTrials(starter, case)) as runner:
            clipped = _compare_with_reference(runner, task, controls, result)
        if result.ok and clipped:
            _check_unclipped(starter, task, controls, result)
        add_workload_results(result, runner.workload_results, controls)
    except CaseFailed as failure:
        if failure.status != "oom":
            raise
        reason = f"{failure.reason}; {_oom_advice(controls)}"
        raise CaseFailed("oom", reason, failure.detail) from None
    if not result.ok:
        is_object = case.workload in workers.objects
        result.reproduce = messages.reproduce(
            replace(secrets.public(case), setup=result.setup), controls, is_object
        )
    return result


def _oom_advice(controls: Controls) -> str:
    untried = ["--reference fp32"] * (controls.reference != "fp32")
    untried += ["--steps 1"] * (controls.steps != 1)
    return f"try {', '.join([*untried, 'a smaller --batch'])}, or fewer layers (--arg layers=2)"


def _compare_with_reference(
    runner: WorkloadTrials, task: Task, controls: Controls, result: CheckResult
) -> bool:
    """Fills in `result`, and returns whether clipping scaled any step's gradients down."""
    setup, clipped = task.case.setup, False
    result.reference = runner.model_facts.reference
    result.notes += _size_notes(runner.model_facts, setup, controls)
    if result.rule == "pytorch":
        judge_as_pytorch(runner, task.tolerance, result)
    else:
        first = runner.comparison(Variant())
        clipped = _was_clipped(first, setup.clip_norm)
        kind = first.tensor_kind(setup.mode)
        search = VariantSearch(runner, runner.model_facts, setup, kind, result)
        comparisons = search.comparisons(first)
        CheckConclusion(runner, setup, kind, result).fill_in(comparisons)
    _add_costs(runner, result)
    return clipped


def _add_costs(runner: WorkloadTrials, result: CheckResult) -> None:
    """The checked setup's peak memory, compile statistics and plans."""
    first = runner.costs[0]
    result.compilation = compilation = first.compilation
    result.peak_memory_mb = round(max(rank.peak_bytes for rank in runner.costs) / 1e6, 1)
    result.adopt(first.plan)
    result.add_layout(first.layout)
    if compilation and not compilation.graphs:
        result.notes.append("torch.compile captured no graph, so only eager code was checked")
    if compilation and compilation.captured is None:
        with suppress(CaseFailed):  # the status does not depend on this figure
            result.compilation = replace(compilation, captured=runner.captured_share())


def _check_unclipped(
    starter: WorkerStarter, task: Task, controls: Controls, result: CheckResult
) -> None:
    """Checks the case again without clipping, which hides a wrong factor that all gradients have:
    it scales them to the same norm either way."""
    case = replace(task.case, setup=replace(task.case.setup, clip_norm=None))
    other = CheckResult.of(secrets.public(case), "ok")
    result.sharpened.append("no-clipping")
    try:
        with closing(WorkloadTrials(starter, case, tests_workload=False)) as runner:
            _compare_with_reference(runner, dataclasses.replace(task, case=case), controls, other)
    except CaseFailed as failure:
        other.status, other.reason = "inconclusive", failure.reason
    if other.ok:
        result.resolution = max(result.resolution or 0, other.resolution or 0)
        return
    result.status, result.reason = other.status, f"without clipping, {other.reason}"
    result.resolution, result.worst, result.origin = other.resolution, other.worst, other.origin
    result.findings = [dataclasses.replace(each, message=result.reason) for each in other.findings]


def _size_notes(facts: ModelFacts, setup: Setup, controls: Controls) -> Iterator[str]:
    """Says where the check was made smaller to save memory or time."""
    if facts.reference == "fp32":
        why = "" if controls.reference else ", because fp64 would not fit in memory"
        yield f"the reference is fp32{why}"
    if facts.micro_batches != setup.accum:
        yield f"each step was checked with {facts.micro_batches} micro-batches, not {setup.accum}"


def _was_clipped(comparison: VariantComparison, clip_norm: float | None) -> bool:
    squares: dict[int, float] = defaultdict(float)
    for measured in comparison.trial.measurements:
        squares[measured.step] += measured.scale**2 * (measured.kind == "gradient")
    return bool(clip_norm and max(squares.values()) ** 0.5 > 0.9 * clip_norm)


CHECK = CaseCommandSpec(
    "check", "steplab.check.worker.main:CheckWorker", check_task, needs_own_cores=False
)

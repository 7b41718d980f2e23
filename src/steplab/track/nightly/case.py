"""What a night does to one task: check it, time it against eager, and profile it."""

import dataclasses
from contextlib import suppress

from msgspec.structs import replace

from steplab.bench import BENCH, BenchResult, TimedCase, compare, sample, summarise
from steplab.check import CHECK, CheckResult
from steplab.core import secrets
from steplab.core.case import Case
from steplab.core.errors import CaseFailed
from steplab.run.command import CaseCommandSpec, TaskWorkers
from steplab.run.policy.effects import PolicyEffects
from steplab.run.tasks import Task
from steplab.trace import PROFILE, ProfileResult
from steplab.track.nightly.control import TimedWithControl
from steplab.track.nightly.result import NightlyResult

_SITTINGS = 3
_PROFILED_STEPS = 3
_STILL_TIMED = ("ok", "inconclusive", "oom")  # the check's reference may be all that did not fit


def track(task: Task, workers: TaskWorkers) -> NightlyResult:
    result = _checked(task, workers)
    if result.status not in _STILL_TIMED:
        return result
    if plan := result.plan:  # the cuts that were checked are the cuts that are timed
        case, baseline = (
            each and replace(each, setup=each.setup.following(plan))
            for each in (task.case, task.baseline)
        )
        task = dataclasses.replace(task, case=case or task.case, baseline=baseline)
    try:
        _time(task, _for(BENCH, task, workers), result)
    except CaseFailed as failure:
        _fail(result, task, failure, "in the timing")
        return result
    try:
        controls = replace(workers.controls, steps=_PROFILED_STEPS)
        profile = dataclasses.replace(workers, controls=controls).perform(PROFILE, task)
        result.profile = profile if isinstance(profile, ProfileResult) else None
    except CaseFailed as failure:
        result.notes.append(f"there is no profile: recording it ended in {failure.status}")
    return result


def cover(task: Task, workers: TaskWorkers) -> NightlyResult:
    """Graphs and compile time come from the check, and memory from three steps of each side."""
    result = _checked(task, workers)
    if result.status in _STILL_TIMED:
        workers = _for(BENCH, task, workers)
        try:
            result.peak_memory_mb = peak = _peak_mb(task.case, workers)
        except CaseFailed as failure:
            _fail(result, task, failure, "in measuring memory")
            return result
        with suppress(CaseFailed):  # that eager does not fit is no fault of the case
            if task.baseline and peak:
                result.memory_ratio = _peak_mb(task.baseline, workers) / peak
    return result


# Every compile is cold, so its time compares, and no stale kernel passes for new code.
NIGHTLY = CaseCommandSpec("nightly", CHECK.job, track, needs_own_cores=True, compiles_cold=True)
COVERAGE = CaseCommandSpec("nightly", CHECK.job, cover, needs_own_cores=False, compiles_cold=True)


def _for(command: CaseCommandSpec, task: Task, workers: TaskWorkers) -> TaskWorkers:
    workers.launcher.warm([command.job.partition(":")[0]], task.case.setup.env)
    return dataclasses.replace(workers, job=command.job)


def _checked(task: Task, workers: TaskWorkers) -> NightlyResult:
    if rule := PolicyEffects(task.request.standing, task.case.setup, checking=True).skip():
        raise CaseFailed("skipped", str(rule))
    result = NightlyResult.of(secrets.public(task.case), "ok")
    alone = dataclasses.replace(task, case=replace(task.case, against={}), baseline=None)
    usual_steps = dataclasses.replace(workers, controls=replace(workers.controls, steps=None))
    try:
        check = usual_steps.perform(CHECK, alone)
    except CaseFailed as failure:
        _fail(result, task, failure, "in the check")
        return result
    assert isinstance(check, CheckResult)
    result.check, result.checked, result.resolution = check, check.ok, check.resolution
    result.status, result.reason = check.status, check.reason
    result.notes += check.notes
    result.adopt(check.plan)
    if compiled := check.compilation:
        result.compile_s, result.compile_cache = compiled.compile_s, compiled.cache
        result.graphs, result.graph_breaks = compiled.graphs, compiled.graph_breaks
        result.captured = compiled.captured
    return result


def _fail(result: NightlyResult, task: Task, failure: CaseFailed, stage: str) -> None:
    known = secrets.known_secrets(task.case)
    result.status, result.reason = failure.status, secrets.scrub(failure.reason, known)
    result.detail = failure.detail and secrets.scrub(failure.detail, known)
    result.notes.append(f"the {failure.status} came {stage}")


def _time(task: Task, workers: TaskWorkers, result: NightlyResult) -> None:
    side = TimedWithControl(task.case, workers)
    if task.baseline is None:
        bench = _alone(side, task)
    else:
        bench = compare(task, side, TimedCase(task.baseline, workers, is_baseline=True))
    result.bench, result.control_ms, result.waited = bench, side.control_ms, side.waited
    result.step_ms, result.step_ci_ms = bench.step_ms, bench.step_ci_ms
    result.samples_per_s, result.peak_memory_mb = bench.samples_per_s, bench.peak_memory_mb
    result.notes += [note for note in bench.notes if note not in result.notes]
    if result.checked:
        result.speedup, result.speedup_ci = bench.speedup, bench.speedup_ci
    if bench.baseline and bench.baseline.peak_memory_mb and bench.peak_memory_mb:
        result.memory_ratio = bench.baseline.peak_memory_mb / bench.peak_memory_mb


def _alone(side: TimedCase, task: Task) -> BenchResult:
    """In several processes, because one differs from the next for as long as it lives."""
    steps = side.controls.steps
    sittings = _SITTINGS if steps is None or steps >= 4 * _SITTINGS else 1
    for sitting in range(sittings):
        with side.running():
            sample(side, steps and (steps + sitting) // sittings, side.budget / sittings)
            if sitting == sittings - 1:
                side.count_flops()
    return summarise(side, task.environment)


def _peak_mb(case: Case, workers: TaskWorkers) -> float:
    controls = replace(workers.controls, warmup=2)
    with TimedCase(case, dataclasses.replace(workers, controls=controls)).running() as side:
        side.sample(1)
    return round(max(block.peak_bytes for block in side.latest) / 1e6, 1)

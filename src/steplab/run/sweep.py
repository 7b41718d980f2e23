"""A run of a case command: plans its cases, has a site run them, and commits each result."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from steplab.core import secrets
from steplab.core.controls import CHECKING, Controls
from steplab.core.environment import Environment
from steplab.core.result import Result
from steplab.run.cases.request import Request
from steplab.run.cases.resolver import Resolver
from steplab.run.cases.selection import CaseSelection
from steplab.run.command import CaseCommandSpec, RunObserver, planned
from steplab.run.executors.choose import executor_for
from steplab.run.executors.sequential import Executor, has_jobs_out
from steplab.run.executors.work import FinishedTask, RunContext
from steplab.run.processes.launcher import Launcher
from steplab.run.resuming import other_versions, outdated
from steplab.run.tasks import Task
from steplab.store import sources
from steplab.store.store import MissingResults, Store
from steplab.ui.numbers import plural


@dataclass(frozen=True)
class SweepOutcome:
    run: str | None
    """The id in the store. A dry run has none."""
    results: list[Result]
    selection: CaseSelection = field(default_factory=CaseSelection)


def run_sweep(command: CaseCommandSpec, request: Request, observer: RunObserver) -> SweepOutcome:
    """Raises InputError before any case starts, or when the store cannot be written."""
    with _launcher(request) as launcher, tempfile.NamedTemporaryFile(prefix="steplab-") as log:
        selection, controls = request.read(command.name, observer.notice)
        site = executor_for(request, controls, launcher, observer.notice)
        resolver = Resolver(
            launcher,
            command.job,
            request.objects,
            Path(log.name),
            controls,
            checking=command.name == "check",
            aim=command.aim,
            room=site.room,
        )
        tasks = resolver.tasks(selection.cases)
        if request.dry_run:
            return SweepOutcome(None, [planned(command, task) for task in tasks], selection)
        with Store(request.store, create=True, notice=observer.notice) as store:
            run = _open_run(store, command, request, controls, tasks, observer)
            work = RunContext(
                command=command,
                controls=controls,
                objects=request.objects,
                libraries=resolver.libraries,
                folder=store.run_folder(run),
            )
            with store.holding(run):
                complete(store, run, site, work, tasks, observer)
            records = command.across_cases(store.records(store.run(run)))
    by_key = {record.key: record.result for record in records}
    return SweepOutcome(run, [by_key[task.key] for task in tasks], selection)


def complete(
    store: Store,
    run: str,
    site: Executor,
    work: RunContext,
    tasks: Sequence[Task],
    observer: RunObserver,
    annotated: Callable[[Result, Task], Result] = lambda result, _: result,
) -> None:
    """Runs the tasks that the run is missing, and those whose results are of older code."""
    own = {task.key for task in tasks}
    # Jobs that an earlier coordinator sent may bring more such results.
    for again in [False, True] if has_jobs_out(work) else [False]:
        old = outdated(store, run, tasks)
        if keys := old.keys & own:
            observer.notice(
                f"since run {run} began, {old}: {plural(len(keys), 'case')} must run again"
            )
            store.discard(run, keys, tasks[0].environment.git)
        if keys or not again:
            _run_missing(store, run, site, work, tasks, observer, annotated)


def _run_missing(
    store: Store,
    run: str,
    site: Executor,
    work: RunContext,
    tasks: Sequence[Task],
    observer: RunObserver,
    annotated: Callable[[Result, Task], Result],
) -> None:
    gaps, then = store.gaps(run), store.run(run).controls
    left = {task.key: task for task in _missing(gaps, tasks, then, work)}

    def keep(done: FinishedTask) -> None:
        if task := left.get(done.key):
            store.add(run, task.key, annotated(done.result, task), done.environment)
            observer.finished(task, done.result)
        elif gaps.filled_by(done.key, done.result):  # an earlier coordinator asked for it
            store.add(run, done.key, done.result, done.environment)

    observer.began(run, list(left.values()))
    site.run(work, list(left.values()), observer, keep)


def _launcher(request: Request) -> Launcher:
    """The others are met before anything can be refused, so that they are not left waiting."""
    if request.allocation is None:
        return Launcher()
    from steplab.run.processes.multi_node import lead

    return lead(request.allocation)


def _open_run(
    store: Store,
    command: CaseCommandSpec,
    request: Request,
    controls: Controls,
    tasks: list[Task],
    observer: RunObserver,
) -> str:
    cases = {task.key: secrets.public(task.request) for task in tasks}
    environment = tasks[0].environment
    run = store.closest_run(command.name, list(cases)) if request.resume else None
    if request.resume:
        why = _obstacle(store, run, controls, tasks) if run else "no stored run has these cases"
        if why:
            observer.notice(f"{why}, so this is a new run")
            run = None
    if run is None:
        return store.begin(command.name, controls, environment, cases)
    if changes := differences(store.run(run).environment, environment):
        observer.notice(f"since run {run} began, its {' and '.join(changes)} changed")
    store.extend(run, cases)
    return run


def _obstacle(store: Store, name: str, controls: Controls, tasks: list[Task]) -> str | None:
    """Why the run cannot go on."""
    run, now = store.run(name), tasks[0].environment
    if run.command == "check" and standard(run.controls) != standard(controls):
        return f"run {name} was checked to another standard"
    if run.command == "predict" and controls.validate and not run.controls.validate:
        return f"run {name} measured nothing"
    if packages := other_versions(run.environment, now):
        return f"since run {name} began, the version of {' and '.join(packages)} changed"
    # Results are replaced only where others can be kept. Those of another commit are history.
    old, commits = (
        outdated(store, name, tasks),
        {e.git and e.git.commit for e in (run.environment, now)},
    )
    partly = old.keys <= {task.key for task in tasks} and len(old.keys) < sum(run.statuses.values())
    return f"since run {name} began, {old}" if old and (len(commits) > 1 or not partly) else None


def standard(controls: Controls) -> tuple[object, ...]:
    """What a verdict depends on: a pass under one of these is none under another."""
    return tuple(getattr(controls, key) for key in (*CHECKING, "steps"))


def differences(then: Environment, now: Environment) -> list[str]:
    parts = ("hardware", "versions", "flags", "git")
    return [part for part in parts if getattr(then, part) != getattr(now, part)]


def _missing(
    gaps: MissingResults, tasks: Sequence[Task], then: Controls, work: RunContext
) -> list[Task]:
    """Those that have had no fair try, and those that met a limit and may fit a new one."""
    now = work.controls
    again = {"timeout"} if now.timeout > then.timeout else set()
    again |= {"oom"} if now.memory_limit != then.memory_limit else set()

    def is_missing(task: Task) -> bool:
        if (status := gaps.tried.get(task.key)) is None or status in again:
            return True
        # One that still does not load costs nothing, and may fail for another reason now.
        return bool(task.failure) and status != "ok" and not sources.recorded(work.folder, task.key)

    return list(filter(is_missing, tasks))

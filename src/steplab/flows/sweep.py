"""Runs the cases of a request one after another, and commits each result as it arrives."""

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from steplab.flows.request import Request
from steplab.flows.selection import Selection
from steplab.flows.tasks import Aiming, Planner, Task
from steplab.launch.local import Launcher, Team
from steplab.report.scaling import with_scaling
from steplab.spec import secrets
from steplab.spec.case import Case
from steplab.spec.controls import Controls
from steplab.spec.environment import Environment
from steplab.spec.errors import CaseFailed
from steplab.spec.result_types import RESULT_TYPES
from steplab.spec.results import Result
from steplab.store.store import Store


@dataclass(frozen=True)
class Workers:
    """Starts the processes of one task."""

    launcher: Launcher
    job: str
    controls: Controls
    objects: Mapping[str, bytes]
    log: Path

    def start(self, case: Case) -> Team:
        setup = case.setup
        return self.launcher.start(
            self.job,
            ranks=setup.ranks,
            threads=setup.threads or 1,
            env=setup.env,
            log=self.log,
            # On a GPU the limit is the device's, and the job sets it.
            memory_limit=self.controls.memory_limit if setup.device == "cpu" else None,
            timeout=self.controls.timeout,
        )

    def perform(self, command: "Command", task: Task) -> Result:
        """Does another command's work within this one's. Raises CaseFailed."""
        self.launcher.warm([command.job.partition(":")[0]], task.case.setup.env)
        return command.perform(task, replace(self, job=command.job))


@dataclass(frozen=True)
class Command:
    """What a case command does to one task."""

    name: str
    job: str
    """The class that its workers run, as `module:Class`."""
    perform: Callable[[Task, Workers], Result]
    """Raises CaseFailed."""
    needs_own_cores: bool
    """Whether sharing cores among ranks would falsify its results."""
    aim: Aiming | None = None
    """For a command that runs no case, and so lacks no device: fits a case to its hardware."""


class Observer:
    """Is told how a run is going. This one ignores it."""

    def notice(self, text: str) -> None: ...

    def doing(self, text: str) -> None:
        """Progress of work that has no list of tasks."""

    def began(self, run: str, tasks: list[Task]) -> None: ...

    def started(self, task: Task) -> None: ...

    def finished(self, task: Task, result: Result) -> None: ...


@dataclass(frozen=True)
class Outcome:
    run: str | None
    """The id in the store. A dry run has none."""
    results: list[Result]
    selection: Selection = field(default_factory=Selection)


def run_sweep(command: Command, request: Request, observer: Observer) -> Outcome:
    """Raises InputError before any case starts, or when the store cannot be written."""
    selection, controls = request.read(command.name, observer.notice)
    with Launcher() as launcher, tempfile.NamedTemporaryFile(prefix="steplab-") as scratch:
        module = command.job.partition(":")[0]
        checking = command.name == "check"
        log = Path(scratch.name)
        planner = Planner(launcher, module, request.objects, log, controls, checking, command.aim)
        tasks = planner.tasks(selection.cases)
        if request.dry_run:
            return Outcome(None, [planned(command, task) for task in tasks], selection)
        with Store(request.store, create=True) as store:
            run = _open_run(store, command, request, controls, tasks, observer)
            with store.holding(run):
                left = missing(store, run, tasks, controls)
                observer.began(run, left)
                for task in left:
                    observer.started(task)
                    log = store.folder / "runs" / run / f"{task.key[:12]}.log"
                    workers = Workers(launcher, command.job, controls, request.objects, log)
                    result = perform(command, task, workers, planner)
                    if log.exists():
                        result.log = log.relative_to(store.folder).as_posix()
                    store.add(run, task.key, result, task.environment)
                    observer.finished(task, result)
            records = with_scaling(store.records(store.run(run)))
    by_key = {record.key: record.result for record in records}
    return Outcome(run, [by_key[task.key] for task in tasks], selection)


def _open_run(
    store: Store,
    command: Command,
    request: Request,
    controls: Controls,
    tasks: list[Task],
    observer: Observer,
) -> str:
    cases = {task.key: secrets.public(task.request) for task in tasks}
    environment = tasks[0].environment
    run = store.closest_run(command.name, list(cases)) if request.resume else None
    if run is None:
        if request.resume:
            observer.notice("no stored run has these cases, so this is a new run")
        return store.begin(command.name, controls, environment, cases)
    if command.name == "check" and standard(store.run(run).controls) != standard(controls):
        observer.notice(f"run {run} was checked to another standard, so this is a new run")
        return store.begin(command.name, controls, environment, cases)
    if command.name == "predict" and controls.validate and not store.run(run).controls.validate:
        observer.notice(f"run {run} measured nothing, so this is a new run")
        return store.begin(command.name, controls, environment, cases)
    if changes := differences(store.run(run).environment, environment):
        observer.notice(f"since run {run} began, its {' and '.join(changes)} changed")
    store.extend(run, cases)
    return run


def standard(controls: Controls) -> tuple[object, ...]:
    """What a verdict depends on: a pass under one of these is none under another."""
    return controls.rule, controls.reference, controls.second_shape, controls.steps


def differences(then: Environment, now: Environment) -> list[str]:
    parts = ("hardware", "versions", "flags", "git")
    return [part for part in parts if getattr(then, part) != getattr(now, part)]


def missing(store: Store, run: str, tasks: list[Task], controls: Controls) -> list[Task]:
    """A skipped case never ran, and one that met a limit may fit a new one."""
    statuses, then = store.statuses(run), store.run(run).controls
    again = {"skipped"}
    again |= {"timeout"} if controls.timeout > then.timeout else set()
    again |= {"oom"} if controls.memory_limit != then.memory_limit else set()
    return [task for task in tasks if statuses.get(task.key, "skipped") in again]


def planned(command: Command, task: Task) -> Result:
    if task.failure:
        return _failed(command, task, task.failure)
    return RESULT_TYPES[command.name].of(secrets.public(task.case), "planned", notes=task.notes)


def perform(command: Command, task: Task, workers: Workers, planner: Planner) -> Result:
    try:
        if task.failure:
            raise task.failure
        for case in filter(None, (task.case, task.baseline)):
            if lack := what_is_lacking(case, task.environment, command, workers.controls):
                failure = CaseFailed("skipped", lack)
                raise failure if case is task.case else failure.of_baseline()
            planner.warm(case)
        result = command.perform(task, workers)
        result.notes = [*task.notes, *result.notes]
        return result
    except CaseFailed as failure:
        return _failed(command, task, failure)
    finally:
        secrets.scrub_file(workers.log, secrets.known_secrets(task.case))


def _failed(command: Command, task: Task, failure: CaseFailed) -> Result:
    case = task.case
    known = secrets.known_secrets(case)
    return RESULT_TYPES[command.name].of(
        secrets.public(case),
        failure.status,
        reason=secrets.scrub(failure.reason, known),
        detail=failure.detail and secrets.scrub(failure.detail, known),
        notes=task.notes,
    )


def what_is_lacking(
    case: Case, environment: Environment, command: Command, controls: Controls
) -> str | None:
    """What the machine lacks for this case, if anything."""
    setup, hardware = case.setup, environment.hardware
    if command.aim:
        absent = case.hardware is None and setup.device == "cuda" and not hardware.gpus
        return "this machine has no CUDA device; name one with --hardware" if absent else None
    if setup.nodes > 1:
        return f"needs {setup.nodes} machines; this run has one"
    if setup.device == "cuda" and not hardware.gpus:
        return "needs a CUDA device; this machine has none"
    if controls.oversubscribe or not command.needs_own_cores:
        return None
    if setup.device == "cuda" and setup.ranks > len(hardware.gpus):
        return (
            f"needs {setup.ranks} GPUs; this machine has {len(hardware.gpus)} (see --oversubscribe)"
        )
    if (wanted := setup.ranks * (setup.threads or 1)) > hardware.cpus:
        return f"needs {wanted} cores; this machine has {hardware.cpus} (see --oversubscribe)"
    return None

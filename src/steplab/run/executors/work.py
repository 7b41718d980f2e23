"""A run's work on one task, wherever that happens."""

import dataclasses
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from steplab.core import secrets
from steplab.core.controls import Controls
from steplab.core.environment import Environment, Host
from steplab.core.errors import CaseFailed
from steplab.core.result import Result
from steplab.run.command import CaseCommandSpec, TaskWorkers, failed, what_is_lacking
from steplab.run.preflight import describe_machines, warm_for
from steplab.run.processes.launcher import Launcher
from steplab.run.tasks import Task
from steplab.store import file_stem, sources


class FinishedTask(NamedTuple):
    key: str
    result: Result
    environment: Environment
    """Of the first machine that it ran on."""


@dataclass(frozen=True, kw_only=True)
class RunContext:
    """What all tasks of a run have in common. It can be sent to another machine."""

    command: CaseCommandSpec
    controls: Controls
    objects: Mapping[str, bytes]
    libraries: Sequence[str]
    """What the user's workloads import that is worth importing once."""
    folder: Path
    """The run's own, in the store."""
    attempt: int = 1
    """Above 1 for tasks that are measured again, whose earlier files must stay."""
    start: sources.RunStart = field(
        default_factory=lambda: sources.RunStart(time.time(), sources.python_path())
    )

    def log(self, task: Task) -> Path:
        suffix = f"-{self.attempt}" if self.attempt > 1 else ""
        return self.folder / f"{file_stem(task.key)}{suffix}.log"

    def failure(self, task: Task, failure: CaseFailed) -> FinishedTask:
        return self.done(task, failed(self.command, task, failure))

    def done(self, task: Task, result: Result) -> FinishedTask:
        if (log := self.log(task)).exists():
            result.log = log.relative_to(self.folder.parents[1]).as_posix()
        return FinishedTask(task.key, result, task.environment)


class TaskRunner:
    """Does tasks one after another, with one launcher."""

    def __init__(self, work: RunContext, launcher: Launcher) -> None:
        self._work, self._launcher = work, launcher
        self._surveys: dict[object, list[Environment]] = {}

    def __call__(self, task: Task) -> FinishedTask:
        work, hosts = self._work, list[Host]()
        try:
            if task.failure:
                raise task.failure
            machines = self._machines(task)
            task = dataclasses.replace(task, environment=machines[0])
            self._check_room(task, machines)
            if not work.command.aim:
                hosts = [Host(each.host, each.hardware) for each in machines]
            with self._recording(task):
                result = self._perform(task)
            result.notes = [*task.notes, *result.notes, *_mismatches(machines)]
        except CaseFailed as failure:
            result = failed(work.command, task, failure)
        finally:
            secrets.scrub_file(work.log(task), secrets.known_secrets(task.case))
        result.ran_on = hosts[: task.case.setup.machines]
        return work.done(task, result)

    @contextmanager
    def _recording(self, task: Task) -> Iterator[None]:
        """Keeps which files the task ran, so that a resumed run can tell if they were edited."""
        work = self._work
        if work.attempt > 1:
            yield
            return
        sources.ask_workers(work.folder, task.key)
        try:
            yield
        finally:
            sources.record(work.folder, task.key, task.cases, work.start)

    def _perform(self, task: Task) -> Result:
        work, launcher = self._work, self._launcher
        for case in task.cases:
            warm_for(launcher, work.command.job, case, work.objects, work.libraries)
        launcher.compile_cache = os.urandom(6).hex() if work.command.compiles_cold else None
        workers = TaskWorkers(
            launcher, work.command.job, work.controls, work.objects, work.log(task)
        )
        return work.command.perform(task, workers)

    def _check_room(self, task: Task, machines: Sequence[Environment]) -> None:
        work, count = self._work, self._launcher.machines
        for case in task.cases:
            for machine in machines[: case.setup.machines]:
                if lack := what_is_lacking(case, machine, work.command, work.controls, count):
                    failure = CaseFailed("skipped", lack)
                    raise failure if case is task.case else failure.of_baseline()

    def _machines(self, task: Task) -> list[Environment]:
        """What the planner saw holds for the machine that it was on, and no other."""
        nodes = min(max(case.setup.machines for case in task.cases), self._launcher.machines)
        if nodes == 1 and not task.environment.described:
            return [task.environment]
        env = task.case.setup.env
        if (question := (nodes, *env.items())) not in self._surveys:
            warm_for(self._launcher, self._work.command.job, task.case, self._work.objects)
            self._surveys[question] = describe_machines(self._launcher, env, nodes)
        return [replace(each, git=task.environment.git) for each in self._surveys[question]]


def _mismatches(machines: Sequence[Environment]) -> list[str]:
    def kind(machine: Environment) -> tuple[str, set[str]]:
        return machine.hardware.cpu, {gpu.name for gpu in machine.hardware.gpus}

    first, *others = machines
    notes = []
    if any(kind(other) != kind(first) for other in others):
        notes.append("its machines differ in hardware, and the slowest sets the pace")
    if any(other.versions != first.versions for other in others):
        notes.append("its machines have different versions of the packages")
    return notes

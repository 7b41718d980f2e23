"""What a case command is: its work on one task, its workers, and what it needs of a machine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from steplab.flows.tasks import Aiming, Task
from steplab.launch.local import Launcher, Team
from steplab.spec import secrets
from steplab.spec.case import Case
from steplab.spec.controls import Controls
from steplab.spec.environment import Environment
from steplab.spec.errors import CaseFailed, Disrupted
from steplab.spec.result_types import RESULT_TYPES
from steplab.spec.results import Result
from steplab.spec.room import shortage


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
            nodes=setup.machines,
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
    compiles_cold: bool = False
    """Whether each task starts with an empty cache of compiled code."""


class Observer:
    """Is told how a run is going. This one ignores it."""

    def notice(self, text: str) -> None: ...

    def doing(self, text: str) -> None:
        """Progress of work that has no list of tasks."""

    def began(self, run: str, tasks: list[Task]) -> None: ...

    def started(self, task: Task) -> None: ...

    def finished(self, task: Task, result: Result) -> None: ...


def planned(command: Command, task: Task) -> Result:
    if task.failure:
        return failed(command, task, task.failure)
    return RESULT_TYPES[command.name].of(secrets.public(task.case), "planned", notes=task.notes)


def failed(command: Command, task: Task, failure: CaseFailed) -> Result:
    case = task.case
    known = secrets.known_secrets(case)
    return RESULT_TYPES[command.name].of(
        secrets.public(case),
        failure.status,
        reason=secrets.scrub(failure.reason, known),
        detail=failure.detail and secrets.scrub(failure.detail, known),
        notes=list(task.notes),
        disrupted=isinstance(failure, Disrupted),
    )


def what_is_lacking(
    case: Case, environment: Environment, command: Command, controls: Controls, machines: int = 1
) -> str | None:
    """What so many machines like this one lack for the case, if anything."""
    setup, hardware = case.setup, environment.hardware
    if command.aim:
        absent = case.hardware is None and setup.device == "cuda" and not hardware.gpus
        return "this machine has no CUDA device; name one with --hardware" if absent else None
    if setup.machines > machines:
        return f"needs {setup.nodes} machines; this run has {machines}"
    if setup.device == "cuda" and not hardware.gpus:
        return "needs a CUDA device; this machine has none"
    if controls.oversubscribe or not command.needs_own_cores:
        return None
    lack = shortage(setup, hardware)
    return lack and f"{lack} (see --oversubscribe)"

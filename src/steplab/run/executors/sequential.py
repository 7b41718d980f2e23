"""The plainest site: one case after another, on the machines that the launcher has."""

from collections.abc import Callable, Sequence

from steplab.core.errors import InputError
from steplab.run.command import RunObserver
from steplab.run.executors.work import FinishedTask, RunContext, TaskRunner
from steplab.run.processes.launcher import Launcher
from steplab.run.resources import Resources
from steplab.run.tasks import Task

Keep = Callable[[FinishedTask], None]
"""Commits a result, which may be of a task that an earlier coordinator sent out. Only the main
thread calls it."""
JOBS_FOLDER = "slurm"


class JobsDetached(Exception):
    """The jobs are on their way, and nobody waits for them."""

    def __init__(self, run: str, pending: int) -> None:
        self.run, self.pending = run, pending


class Executor:
    def __init__(self, launcher: Launcher, room: Resources) -> None:
        self.launcher, self.room = launcher, room

    def run(
        self, work: RunContext, tasks: Sequence[Task], observer: RunObserver, keep: Keep
    ) -> None:
        """Returns when each task's result has been kept. Raises InputError."""
        refuse_if_jobs_are_out(work)
        perform = TaskRunner(work, self.launcher)
        for task in tasks:
            observer.started(task)
            keep(perform(task))


def has_jobs_out(work: RunContext) -> bool:
    return any((work.folder / JOBS_FOLDER).glob("*"))


def refuse_if_jobs_are_out(work: RunContext) -> None:
    if has_jobs_out(work):
        raise InputError(f"run {work.folder.name} has jobs on Slurm; add --launcher slurm")

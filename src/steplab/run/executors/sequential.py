"""The base executor: runs one case after another, on the launcher's machines."""

from collections.abc import Callable, Sequence

from steplab.core.errors import InputError
from steplab.run.command import RunObserver
from steplab.run.executors.task_runner import FinishedTask, RunContext, TaskRunner
from steplab.run.processes.launcher import Launcher
from steplab.run.resources import Resources
from steplab.run.tasks import Task

Keep = Callable[[FinishedTask], None]
"""Stores a result, possibly of a task that an earlier coordinator submitted. Only the main
thread calls it."""
JOBS_FOLDER = "slurm"


class JobsDetached(Exception):
    """Raised under `--detach` once the jobs are submitted, to leave without waiting for them."""

    def __init__(self, run: str, pending: int) -> None:
        self.run, self.pending = run, pending


class Executor:
    def __init__(self, launcher: Launcher, resources: Resources) -> None:
        self.launcher, self.resources = launcher, resources

    def run(
        self, context: RunContext, tasks: Sequence[Task], observer: RunObserver, keep: Keep
    ) -> None:
        """Runs the tasks, and passes each result to `keep`. Raises InputError."""
        refuse_if_slurm_jobs(context)
        perform = TaskRunner(context, self.launcher)
        for task in tasks:
            observer.started(task)
            keep(perform(task))


def has_slurm_jobs(context: RunContext) -> bool:
    return any((context.folder / JOBS_FOLDER).glob("*"))


def refuse_if_slurm_jobs(context: RunContext) -> None:
    if has_slurm_jobs(context):
        raise InputError(f"run {context.folder.name} has jobs on Slurm; add --launcher slurm")

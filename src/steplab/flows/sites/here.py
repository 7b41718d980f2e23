"""The plainest site: one case after another, on the machines that the launcher has."""

from collections.abc import Callable, Sequence

from steplab.flows.command import Observer
from steplab.flows.sites.work import Done, Performer, Work
from steplab.flows.tasks import Task
from steplab.launch.local import Launcher
from steplab.spec.errors import InputError
from steplab.spec.room import Room

Keep = Callable[[Done], None]
"""Commits a result, which may be of a task that an earlier coordinator sent out. Only the main
thread calls it."""
JOBS_FOLDER = "slurm"


class Detached(Exception):
    """The jobs are on their way, and nobody waits for them."""

    def __init__(self, run: str, pending: int) -> None:
        self.run, self.pending = run, pending


class Site:
    def __init__(self, launcher: Launcher, room: Room) -> None:
        self.launcher, self.room = launcher, room

    def run(self, work: Work, tasks: Sequence[Task], observer: Observer, keep: Keep) -> None:
        """Returns when each task's result has been kept. Raises InputError."""
        refuse_if_jobs_are_out(work)
        perform = Performer(work, self.launcher)
        for task in tasks:
            observer.started(task)
            keep(perform(task))


def has_jobs_out(work: Work) -> bool:
    return any((work.folder / JOBS_FOLDER).glob("*"))


def refuse_if_jobs_are_out(work: Work) -> None:
    if has_jobs_out(work):
        raise InputError(f"run {work.folder.name} has jobs on Slurm; add --launcher slurm")

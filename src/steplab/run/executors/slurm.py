"""Sends tasks to Slurm in packs, and gathers their results from files.

All that a later coordinator needs to attach is in the packs' folders and in Slurm's queue, where
the jobs carry the run's name.
"""

import sys
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from steplab.core.controls import Controls
from steplab.core.errors import CaseFailed, Disrupted, InputError
from steplab.core.slurm_options import SlurmOptions
from steplab.run.cases.request import Request
from steplab.run.command import RunObserver, what_is_lacking
from steplab.run.executors import local, slurm_commands, slurm_job
from steplab.run.executors.job_folders import JobFolder, JobSpec
from steplab.run.executors.sequential import JOBS_FOLDER, Executor, JobsDetached, Keep
from steplab.run.executors.slurm_commands import JobResources, Partition, SlurmJob, SlurmUnreachable
from steplab.run.executors.work import FinishedTask, RunContext
from steplab.run.processes.launcher import Launcher
from steplab.run.resources import Resources
from steplab.run.tasks import Task

_FIRST_LOOK_S, _LONGEST_WAIT_S = 0.5, 10.0
_FILES_LAG_S = 60  # NFS shows another machine's files up to this much later
_SILENT_SLURM_S = 600
_WAIT_FOR_CANCEL_S = 10


def site(
    request: Request, controls: Controls, launcher: Launcher, notice: Callable[[str], None]
) -> Executor:
    """Raises InputError."""
    if controls.parallel > 1:
        raise InputError("--parallel is for one machine; Slurm runs jobs side by side itself")
    try:
        return SlurmExecutor(launcher, SlurmOptions(**controls.slurm), request.detach)
    except SlurmUnreachable as error:
        if not request.dry_run:
            raise
        notice(f"{error}; the cases are planned for this machine")
        return local.one_by_one(request, launcher)


class SlurmExecutor(Executor):
    def __init__(self, launcher: Launcher, options: SlurmOptions, detach: bool) -> None:
        self._options, self._detach = options, detach
        self._partition = where = slurm_commands.partition(options)
        super().__init__(launcher, Resources(machines=where.nodes, described=where.node))

    def run(
        self, work: RunContext, tasks: Sequence[Task], observer: RunObserver, keep: Keep
    ) -> None:
        """Raises Detached too. Only an interrupt cancels jobs: after a failure they go on."""
        if any(sign in str(work.folder) for sign in "%\\\n"):
            raise InputError(f"Slurm cannot write to {work.folder}, whose name has a % or a \\")
        self.launcher.close()  # the planning is over, and a login node's memory is everyone's
        dispatch = _Dispatch(work, self._partition, self._options, observer, keep)
        try:
            dispatch.attach(tasks)
            dispatch.until_done(self._detach)
        except KeyboardInterrupt:
            dispatch.cancel()
            raise
        except OSError as error:
            raise InputError(f"cannot write in {work.folder}: {error.strerror}") from None


@dataclass
class _Flight:
    """A job that has not been settled."""

    pack: JobFolder
    ticket: JobSpec
    begun: set[str] = field(default_factory=set)
    kept: set[str] = field(default_factory=set)
    completed_at: float | None = None


class _Dispatch:
    def __init__(
        self,
        work: RunContext,
        where: Partition,
        options: SlurmOptions,
        observer: RunObserver,
        keep: Keep,
    ) -> None:
        self._work, self._where, self._options = work, where, options
        self._observer, self._keep = observer, keep
        self._name, self._folder = f"steplab-{work.folder.name}", work.folder / JOBS_FOLDER
        self._open: dict[str, Task] = {}
        self._queue: dict[JobResources, deque[Task]] = {}
        self._flights: list[_Flight] = []
        self._losses: Counter[str] = Counter()
        self._said: set[str] = set()
        self._news = 0
        self._any_accepted = False

    def attach(self, tasks: Sequence[Task]) -> None:
        """Takes over the jobs of an earlier coordinator, and queues the tasks that none has."""
        self._open = {task.key: task for task in tasks}
        for pack in map(JobFolder, sorted(self._folder.glob("*"))):
            if ticket := pack.ticket():
                self._flights.append(_Flight(pack, ticket))
            else:
                self._collect(_Flight(pack, JobSpec("", [])))
                pack.remove()
        ours = {flight.ticket.job for flight in self._flights}
        if strays := [
            j.id for j in slurm_commands.jobs(self._name).values() if not (j.ended or j.id in ours)
        ]:
            slurm_commands.cancel(self._name, *strays)
        if ours:
            self._any_accepted = True
            self._observer.notice(f"attached to {len(ours)} Slurm job{'s' * (len(ours) > 1)}")
        sent = {key for flight in self._flights for key in flight.ticket.keys}
        for task in [task for key, task in self._open.items() if key not in sent]:
            if failure := task.failure or self._lack(task):
                self._finish(self._work.failure(task, failure))
            else:
                self._enqueue(task)

    def until_done(self, detach: bool) -> None:
        wait, heard = _FIRST_LOOK_S, time.monotonic()
        while self._flights or self._queue:
            news = self._news
            with suppress(SlurmUnreachable):
                self._look()
                heard = time.monotonic()
            if time.monotonic() - heard > _SILENT_SLURM_S:
                raise InputError("Slurm does not answer; its jobs go on, and --resume attaches")
            self._submit_more()
            if detach and self._open:
                raise JobsDetached(self._work.folder.name, len(self._open))
            wait = _FIRST_LOOK_S if self._news > news else min(wait * 1.2, _LONGEST_WAIT_S)
            time.sleep(wait if self._flights else 0)
        with suppress(OSError):
            self._folder.rmdir()

    def cancel(self) -> None:
        """Keeps what has been finished."""
        try:
            slurm_commands.cancel(self._name)
            deadline = time.monotonic() + _WAIT_FOR_CANCEL_S
            while time.monotonic() < deadline and not self._all_ended():
                time.sleep(0.2)
        except SlurmUnreachable as error:
            self._observer.notice(f"{error}; run scancel --name={self._name}")
            return
        flights = {flight.pack.folder: flight for flight in self._flights}
        for pack in map(JobFolder, sorted(self._folder.glob("*"))):
            self._collect(flights.get(pack.folder) or _Flight(pack, JobSpec("", [])))
            pack.remove()

    def _all_ended(self) -> bool:
        return all(job.ended for job in slurm_commands.jobs(self._name).values())

    def _lack(self, task: Task) -> CaseFailed | None:
        work, where = self._work, self._where
        for case in task.cases:
            if lack := what_is_lacking(
                case, task.environment, work.command, work.controls, where.nodes
            ):
                lack = lack.replace("this machine", "a node").replace("this run", "it")
                return CaseFailed("skipped", f"in partition {where.name}: {lack}")
        return None

    def _enqueue(self, task: Task) -> None:
        node, setups = self._where.node, [case.setup for case in task.cases]
        threads = max(setup.ranks_per_node * (setup.threads or 1) for setup in setups)
        gpus = max(setup.ranks_per_node * (setup.device == "cuda") for setup in setups)
        cpus = threads * (node.cpus // node.cores)
        nodes = max(setup.machines for setup in setups)
        shape = JobResources(nodes, min(cpus, node.cpus), min(gpus, len(node.gpus)))
        self._queue.setdefault(shape, deque()).append(task)

    def _submit_more(self) -> None:
        """A refusal may be of one shape, or of any job while too many are queued."""
        refusals = {}
        for shape in list(self._queue):
            try:
                self._submit_all(shape)
            except SlurmUnreachable as refusal:
                refusals[shape] = refusal
        for shape, why in refusals.items():
            if self._flights:
                self._say_once(f"{why}; trying again later")
            elif not self._any_accepted:  # so the options are at fault, and no case is
                raise why
            else:
                for task in self._queue.pop(shape):
                    self._finish(self._work.failure(task, Disrupted("error", str(why))))

    def _submit_all(self, shape: JobResources) -> None:
        waiting = self._queue[shape]
        while waiting and len(self._flights) < self._options.max_jobs:
            tasks = list(islice(waiting, self._options.cases_per_job))
            self._submit(shape, tasks)
            self._any_accepted = True
            for _ in tasks:
                waiting.popleft()
        if not waiting:
            del self._queue[shape]

    def _submit(self, shape: JobResources, tasks: list[Task]) -> None:
        pack = JobFolder.make(self._folder)
        serve = partial(slurm_job.serve, self._work, tasks, pack.folder, list(sys.path))
        try:
            job = slurm_commands.submit(
                self._name, pack.folder, shape, self._where, self._options, serve
            )
        except InputError:
            pack.remove()
            raise
        pack.issue(ticket := JobSpec(job, [task.key for task in tasks]))
        self._flights.append(_Flight(pack, ticket))
        self._observer.doing(f"sent Slurm job {job}")

    def _look(self) -> None:
        """States come before files, so that a job that has ended has written all that it will."""
        jobs = slurm_commands.jobs(self._name) if self._flights else {}
        for flight in list(self._flights):
            job = jobs.get(flight.ticket.job, SlurmJob(flight.ticket.job, "", ""))
            if job.hopeless:
                slurm_commands.cancel(self._name, job.id)
            elif job.state == "PENDING":
                if job.reason != "None":
                    self._say_once(f"a Slurm job is waiting: {job.reason}")
                continue
            disrupted = self._collect(flight)
            if (job.hopeless or job.ended or not job.state) and not self._lags(
                flight, job, disrupted
            ):
                self._settle(flight, job, disrupted)

    def _collect(self, flight: _Flight) -> dict[str, FinishedTask]:
        """Keeps the new results, also of tasks that this coordinator was not asked for.

        Returns the disrupted ones, which await their job's fate.
        """
        for key in flight.pack.begun() - flight.begun:
            flight.begun.add(key)
            if key in self._open:
                self._observer.started(self._open[key])
        disrupted = {}
        for done in flight.pack.answers(self._work.command.name, flight.kept):
            if done.result.disrupted:
                disrupted[done.key] = done
            else:
                self._finish(done)
                flight.kept.add(done.key)
        return disrupted

    def _left(self, flight: _Flight) -> list[str]:
        return [key for key in flight.ticket.keys if key in self._open]

    def _lags(self, flight: _Flight, job: SlurmJob, disrupted: dict[str, FinishedTask]) -> bool:
        if job.state != "COMPLETED" or {*flight.kept, *disrupted} >= set(flight.ticket.keys):
            return False
        flight.completed_at = flight.completed_at or time.monotonic()
        return time.monotonic() - flight.completed_at < _FILES_LAG_S

    def _settle(self, flight: _Flight, job: SlurmJob, disrupted: dict[str, FinishedTask]) -> None:
        """A loss counts against the task that was under way, or against all if none had begun."""
        left, output = self._left(flight), flight.pack.output()
        final = job.hopeless or job.state == "CANCELLED"
        for key in left:
            task = self._open[key]
            self._losses[key] += key in flight.begun or not flight.begun
            if not final and self._losses[key] <= self._options.retries:
                self._enqueue(task)
            elif key in disrupted and not final:
                self._finish(disrupted[key])
            else:
                failure = _failure(job, output, self._losses[key], bool(flight.begun))
                self._finish(self._work.failure(task, failure))
        if again := self._left(flight):
            self._observer.notice(f"{_fate(job)}; {len(again)} of its cases will run again")
        self._news += 1
        self._flights.remove(flight)
        flight.pack.remove()

    def _finish(self, done: FinishedTask) -> None:
        if (tries := self._losses.pop(done.key, 0)) and not done.result.disrupted:
            done.result.notes.append(
                f"ran again after {tries} disrupted tr{'y' if tries == 1 else 'ies'}"
            )
        self._keep(done)
        self._open.pop(done.key, None)
        self._news += 1

    def _say_once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self._observer.notice(text)


def _fate(job: SlurmJob) -> str:
    if job.hopeless:
        return f"Slurm job {job.id} could never start ({job.reason})"
    if not job.state:
        return f"Slurm job {job.id} ended, and Slurm no longer knows how"
    return f"Slurm job {job.id} ended as {job.state}"


def _failure(job: SlurmJob, output: str, tries: int, had_begun: bool) -> Disrupted:
    status = {"TIMEOUT": "timeout", "OUT_OF_MEMORY": "oom"}.get(job.state, "error")
    advice = {"TIMEOUT": "; raise time in [slurm]", "OUT_OF_MEMORY": "; raise mem in [slurm]"}
    reason = _fate(job) + f" (try {tries})" * (tries > 1) + advice.get(job.state, "")
    if job.state == "FAILED" and not had_begun:
        unseen = "it wrote nothing; check its set-up lines, and that the nodes can see the store"
        own = [line for line in output.splitlines() if not line.startswith(("srun:", "slurmstepd"))]
        reason += f" before any case began: {own[-1] if own else unseen}"
    return Disrupted(status, reason, output or None)

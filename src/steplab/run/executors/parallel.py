"""Several cases at once on one machine, each kept to GPUs and cores of its own."""

import dataclasses
import os
import socket
from collections import deque
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack

from msgspec.structs import replace

from steplab.core import machine
from steplab.run.command import RunObserver
from steplab.run.executors.sequential import Executor, Keep, refuse_if_jobs_are_out
from steplab.run.executors.work import FinishedTask, RunContext, TaskRunner
from steplab.run.processes.launch_config import Affinity
from steplab.run.processes.launcher import Launcher
from steplab.run.tasks import Task

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_NOTE = "ran beside other cases, which share the machine's memory, caches and power"


class AffinityPool:
    """Hands out cores and GPUs. GPUs are counted among those that CUDA_VISIBLE_DEVICES shows."""

    def __init__(self, cores: Sequence[tuple[int, ...]], gpus: int) -> None:
        named = os.environ.get(_VISIBLE, "").replace(" ", "").split(",")
        self.gpus = named[:gpus] if _VISIBLE in os.environ else list(map(str, range(gpus)))
        self._cores = list(cores)
        self._taken: list[Affinity] = []

    def take(self, task: Task) -> Affinity | None:
        """None while too little is free. A case that no seat holds has the machine to itself."""
        setups = [case.setup for case in task.cases]
        cores = max(setup.ranks * (setup.threads or 1) for setup in setups)
        gpus = max(setup.ranks * (setup.device == "cuda") for setup in setups)
        whole = cores > len(self._cores) or gpus > len(self.gpus)
        whole |= any(_VISIBLE in setup.env for setup in setups)
        if Affinity() in self._taken or (whole and self._taken):
            return None
        busy = {each for seat in self._taken for each in (*seat.cpus, *seat.gpus)}
        free_cores = [core for core in self._cores if core[0] not in busy][:cores]
        free_gpus = [gpu for gpu in self.gpus if gpu not in busy][:gpus]
        if not whole and (len(free_cores) < cores or len(free_gpus) < gpus):
            return None
        cpus = tuple(cpu for core in free_cores for cpu in core)
        self._taken.append(Affinity() if whole else Affinity(cpus, tuple(free_gpus)))
        return self._taken[-1]

    def give_back(self, seat: Affinity) -> None:
        self._taken.remove(seat)


class ParallelExecutor(Executor):
    """Cases start in their order. Each lane is a thread with a warm server of its own."""

    def run(
        self, work: RunContext, tasks: Sequence[Task], observer: RunObserver, keep: Keep
    ) -> None:
        refuse_if_jobs_are_out(work)
        plain = (task for task in tasks if _VISIBLE not in task.case.setup.env)
        gpus = next((len(task.environment.hardware.gpus) for task in plain), 0)
        seats, waiting = AffinityPool(machine.core_cpus(), gpus), deque(tasks)
        running: dict[Future[FinishedTask], Launcher] = {}
        with ExitStack() as stack:
            idle, pool = self._open_lanes(stack)
            while waiting or running:
                while waiting and idle and (seat := seats.take(waiting[0])) is not None:
                    task, lane = _seated(waiting.popleft(), seat, seats), idle.pop()
                    lane.seat = seat
                    observer.started(task)
                    running[pool.submit(TaskRunner(work, lane), task)] = lane
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    idle.append(running.pop(future))
                    seats.give_back(idle[-1].seat)
                    keep(future.result())

    def _open_lanes(self, stack: ExitStack) -> tuple[list[Launcher], ThreadPoolExecutor]:
        """On the way out the alarm comes first, then the threads end, then their processes."""
        others = [stack.enter_context(Launcher()) for _ in range(self.room.lanes - 1)]
        alarm, trigger = socket.socketpair()
        stack.enter_context(alarm)
        stack.callback(setattr, self.launcher, "alarm", None)
        pool = stack.enter_context(ThreadPoolExecutor(self.room.lanes))
        stack.callback(trigger.close)
        for lane in (lanes := [*others, self.launcher]):
            lane.alarm = alarm
        return lanes, pool


def _seated(task: Task, seat: Affinity, seats: AffinityPool) -> Task:
    if seat == Affinity() or task.failure:
        return task
    hardware = task.environment.hardware
    if seat.gpus:
        own = [hardware.gpus[seats.gpus.index(name)] for name in seat.gpus]
        hardware = replace(hardware, gpus=own)
    environment = replace(task.environment, hardware=hardware)
    return dataclasses.replace(task, environment=environment, notes=[*task.notes, _NOTE])

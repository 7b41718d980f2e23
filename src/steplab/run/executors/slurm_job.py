"""What one Slurm job does: its first node performs the tasks, and the others serve it."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from steplab.run.executors.job_folders import JobFolder
from steplab.run.executors.work import RunContext, TaskRunner
from steplab.run.processes import multi_node
from steplab.run.processes.allocation import Allocation
from steplab.run.processes.rendezvous_stores import FileRendezvousStore
from steplab.run.tasks import Task


def serve(work: RunContext, tasks: Sequence[Task], folder: Path, path: Sequence[str]) -> None:
    """`path` is the coordinator's import path, on which a Workload object may depend."""
    # submitit would sit out a cancellation, and give up some time before the time limit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGUSR2, lambda *_: None)
    sys.path += [entry for entry in path if entry not in sys.path]
    nodes, node = (int(os.environ[f"SLURM_{name}"]) for name in ("JOB_NUM_NODES", "NODEID"))
    allocation, board = Allocation("srun", nodes, node, 1, 0), FileRendezvousStore(folder)
    try:
        if allocation.leads:
            _perform(work, tasks, JobFolder(folder), allocation, board)
        else:
            multi_node.follow(allocation, board)
    except KeyboardInterrupt:
        sys.exit("steplab: told to stop")


def _perform(
    work: RunContext,
    tasks: Sequence[Task],
    pack: JobFolder,
    allocation: Allocation,
    board: FileRendezvousStore,
) -> None:
    with multi_node.lead(allocation, board) as launcher:
        perform = TaskRunner(work, launcher)
        for task in tasks:
            pack.begin(task.key)
            pack.answer(perform(task))
            if launcher.lost:  # the rest do better in another job
                sys.exit(f"steplab: {launcher.lost}")

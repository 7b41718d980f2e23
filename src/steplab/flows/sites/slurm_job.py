"""What one Slurm job does: its first node performs the tasks, and the others serve it."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from steplab.flows.sites.packs import Pack
from steplab.flows.sites.work import Performer, Work
from steplab.flows.tasks import Task
from steplab.launch import spanning
from steplab.launch.allocation import Allocation
from steplab.launch.noticeboards import SharedFile


def serve(work: Work, tasks: Sequence[Task], folder: Path, path: Sequence[str]) -> None:
    """`path` is the coordinator's import path, on which a Workload object may depend."""
    # submitit would sit out a cancellation, and give up some time before the time limit.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    signal.signal(signal.SIGUSR2, lambda *_: None)
    sys.path += [entry for entry in path if entry not in sys.path]
    nodes, node = (int(os.environ[f"SLURM_{name}"]) for name in ("JOB_NUM_NODES", "NODEID"))
    allocation, board = Allocation("srun", nodes, node, 1, 0), SharedFile(folder)
    try:
        if allocation.leads:
            _perform(work, tasks, Pack(folder), allocation, board)
        else:
            spanning.follow(allocation, board)
    except KeyboardInterrupt:
        sys.exit("steplab: told to stop")


def _perform(
    work: Work, tasks: Sequence[Task], pack: Pack, allocation: Allocation, board: SharedFile
) -> None:
    with spanning.lead(allocation, board) as launcher:
        perform = Performer(work, launcher)
        for task in tasks:
            pack.begin(task.key)
            pack.answer(perform(task))
            if launcher.lost:  # the rest do better in another job
                sys.exit(f"steplab: {launcher.lost}")

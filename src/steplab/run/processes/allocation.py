"""The machines that torchrun or srun has started this process on."""

import os
from typing import NamedTuple


class Allocation(NamedTuple):
    started_by: str
    """`torchrun` or `srun`."""
    nodes: int
    node: int
    """This machine's index, from 0."""
    per_node: int
    """The number of processes that were started on each machine."""
    local_rank: int

    @property
    def leads(self) -> bool:
        """Whether this is the one process that coordinates and reports."""
        return not self.node and not self.local_rank


def find_allocation() -> Allocation | None:
    """The allocation, or None if this process is alone. torchrun wins, as srun often starts it."""
    try:
        found = _of_torchrun() or _of_srun()
    except (KeyError, ValueError):
        return None
    return found if found and found.nodes * found.per_node > 1 else None


def _of_torchrun() -> Allocation | None:
    if "TORCHELASTIC_RUN_ID" not in os.environ:
        return None
    names = ("GROUP_WORLD_SIZE", "GROUP_RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK")
    return Allocation("torchrun", *(int(os.environ[name]) for name in names))


def _of_srun() -> Allocation | None:
    # Under `srun --pty bash` only the first task has a shell, and nobody runs steplab on the rest.
    if "SLURM_STEP_NUM_TASKS" not in os.environ or "SLURM_PTY_PORT" in os.environ:
        return None
    names = ("SLURM_STEP_NUM_NODES", "SLURM_NODEID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    nodes, node, tasks, local_rank = (int(os.environ[name]) for name in names)
    return Allocation("srun", nodes, node, -(-tasks // nodes), local_rank)

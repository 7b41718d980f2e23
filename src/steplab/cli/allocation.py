"""torchrun and srun start the same command many times. Only the first process coordinates."""

import click

from steplab.run.processes.allocation import Allocation, find_allocation


def join_allocation(alone: bool = False) -> Allocation | None:
    """Returns only in the first process, which becomes the coordinator.

    The other processes start ranks for it until it is done, and then exit. With `alone`, the
    command needs no other machine, so they exit at once.
    """
    allocation = find_allocation()
    if allocation is None or allocation.leads:
        return None if alone else allocation
    if not alone:
        from steplab.run.processes.multi_node import follow

        follow(allocation)
    raise click.exceptions.Exit(0)

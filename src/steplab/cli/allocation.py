"""Under torchrun or srun the same command starts many times, and one of them reports."""

import click

from steplab.run.processes.allocation import Allocation, find_allocation


def lead_or_serve(alone: bool = False) -> Allocation | None:
    """Returns in the first process only. The others serve it, unless it works `alone`, and exit."""
    allocation = find_allocation()
    if allocation is None or allocation.leads:
        return None if alone else allocation
    if not alone:
        from steplab.run.processes.multi_node import follow

        follow(allocation)
    raise click.exceptions.Exit(0)

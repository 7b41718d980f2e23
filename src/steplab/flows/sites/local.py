"""`--launcher local`: on this machine, or on those of the allocation around us."""

from collections.abc import Callable

from steplab.flows.request import Request
from steplab.flows.sites.here import Site
from steplab.launch.local import Launcher
from steplab.spec.controls import Controls
from steplab.spec.errors import InputError
from steplab.spec.room import Room


def site(
    request: Request, controls: Controls, launcher: Launcher, notice: Callable[[str], None]
) -> Site:
    """Raises InputError."""
    if request.detach:
        raise InputError("--detach needs --launcher slurm")
    if "slurm" in request.controls:
        raise InputError("--slurm needs --launcher slurm")
    if controls.slurm and controls.launcher is None and request.allocation is None:
        notice("the sweep has a [slurm] table, but runs here; --launcher slurm sends it")
    if controls.parallel == 1:
        return one_by_one(request, launcher)
    if launcher.machines > 1:
        raise InputError("--parallel is for one machine, and this allocation has several")
    from steplab.flows.sites.side_by_side import SideBySide  # a plain run starts faster without

    return SideBySide(launcher, Room(lanes=controls.parallel))


def one_by_one(request: Request, launcher: Launcher) -> Site:
    per_node = request.allocation.per_node if request.allocation else None
    return Site(launcher, Room(machines=launcher.machines, cpu_ranks=per_node))

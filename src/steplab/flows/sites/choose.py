"""The site that a request asks for."""

from collections.abc import Callable

from steplab.flows.request import Request
from steplab.flows.sites.here import Site
from steplab.launch.local import Launcher
from steplab.spec.controls import Controls
from steplab.spec.errors import InputError
from steplab.spec.room import Room
from steplab.spec.slurm import SlurmOptions


def site_for(
    request: Request, controls: Controls, launcher: Launcher, notice: Callable[[str], None]
) -> Site:
    """Raises InputError. The others are imported when chosen, so that a plain run starts fast."""
    if controls.launcher == "slurm":
        from steplab.flows.sites.slurm import OnSlurm
        from steplab.launch.slurm import Unreachable

        if controls.parallel > 1:
            raise InputError("--parallel is for one machine; Slurm runs jobs side by side itself")
        try:
            return OnSlurm(launcher, SlurmOptions(**controls.slurm), request.detach)
        except Unreachable as error:
            if not request.dry_run:
                raise
            notice(f"{error}; the cases are planned for this machine")
    elif request.detach:
        raise InputError("--detach needs --launcher slurm")
    elif "slurm" in request.controls:
        raise InputError("--slurm needs --launcher slurm")
    elif controls.slurm and controls.launcher is None and request.allocation is None:
        notice("the sweep has a [slurm] table, but runs here; --launcher slurm sends it")
    if controls.parallel > 1:
        from steplab.flows.sites.side_by_side import SideBySide

        if launcher.machines > 1:
            raise InputError("--parallel is for one machine, and this allocation has several")
        return SideBySide(launcher, Room(lanes=controls.parallel))
    per_node = request.allocation.per_node if request.allocation else None
    return Site(launcher, Room(machines=launcher.machines, cpu_ranks=per_node))

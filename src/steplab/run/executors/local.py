"""`--launcher local`: on this machine, or in the torchrun or srun allocation that started us."""

from collections.abc import Callable

from steplab.core.controls import Controls
from steplab.core.errors import InputError
from steplab.run.cases.request import Request
from steplab.run.executors.sequential import Executor
from steplab.run.processes.launcher import Launcher
from steplab.run.resources import Resources


def make_executor(
    request: Request, controls: Controls, launcher: Launcher, notice: Callable[[str], None]
) -> Executor:
    """Raises InputError."""
    if request.detach:
        raise InputError("--detach needs --launcher slurm")
    if "slurm" in request.controls:
        raise InputError("--slurm needs --launcher slurm")
    if controls.slurm and controls.launcher is None and request.allocation is None:
        notice(
            "the sweep has a [slurm] table, but it will run on this machine; add --launcher "
            "slurm to submit it"
        )
    if controls.parallel == 1:
        return sequential(request, launcher)
    if launcher.machines > 1:
        raise InputError("--parallel is for one machine, and this allocation has several")
    from steplab.run.executors.parallel import ParallelExecutor

    return ParallelExecutor(launcher, Resources(parallel_cases=controls.parallel))


def sequential(request: Request, launcher: Launcher) -> Executor:
    per_node = request.allocation.per_node if request.allocation else None
    return Executor(launcher, Resources(machines=launcher.machines, cpu_ranks=per_node))

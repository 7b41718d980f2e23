"""Chooses the executor that `--launcher` names."""

from collections.abc import Callable
from importlib import import_module

from steplab.core.controls import LAUNCHERS, Controls
from steplab.run.cases.request import Request
from steplab.run.executors.sequential import Executor
from steplab.run.processes.launcher import Launcher


def executor_for(
    request: Request, controls: Controls, launcher: Launcher, notice: Callable[[str], None]
) -> Executor:
    """Raises InputError."""
    module = import_module(LAUNCHERS[controls.launcher or "local"])
    executor: Executor = module.make_executor(request, controls, launcher, notice)
    return executor

"""The site that a request asks for."""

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
    site: Executor = module.site(request, controls, launcher, notice)
    return site

"""The site that a request asks for."""

from collections.abc import Callable
from importlib import import_module

from steplab.flows.request import Request
from steplab.flows.sites.here import Site
from steplab.launch.local import Launcher
from steplab.spec.controls import LAUNCHERS, Controls


def site_for(
    request: Request, controls: Controls, launcher: Launcher, notice: Callable[[str], None]
) -> Site:
    """Raises InputError."""
    module = import_module(LAUNCHERS[controls.launcher or "local"])
    site: Site = module.site(request, controls, launcher, notice)
    return site

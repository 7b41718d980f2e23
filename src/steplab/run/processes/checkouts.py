"""Starts ranks that see a scratch checkout in place of the user's work tree.

All checkouts share the first one's warm server, unless that has imported any of the code under
test, as when the repository is torch's own. Then each has a server to itself.
"""

import importlib
import json
import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from steplab.run.processes import environment, redirect
from steplab.run.processes.launcher import Launcher, WorkerGroup
from steplab.run.processes.redirect import CheckoutPaths

# Their keys do not cover all of a user's code, so one commit could get another's kernels.
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


@dataclass(frozen=True)
class CheckoutLocation:
    move: CheckoutPaths
    cwd: Path
    startup: Path
    """A folder with `redirect.py` as `sitecustomize.py`."""
    caches: Path
    has_packages: bool = False
    """Whether its build has installed any."""

    def variables(self, env: Mapping[str, str]) -> dict[str, str]:
        """A case's own, with those that redirect a fresh interpreter."""
        paths = [str(self.startup), self.move.packages, env.get("PYTHONPATH")]
        paths.append(os.environ.get("PYTHONPATH"))
        return {
            **env,
            **{name: str(self.caches / name) for name in _CACHES},
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            redirect.VARIABLE: json.dumps(self.move),
        }


class SharedServers:
    """What the launchers of all checkouts share."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.modules: dict[str, None] = {}
        self.shareable = True
        self._first: CheckoutLocation | None = None

    def host(self, place: CheckoutLocation) -> CheckoutLocation:
        """The checkout whose server forks the ranks of this one."""
        first = self._first = self._first or place
        shared = self.shareable and not (first.has_packages or place.has_packages)
        return first if shared else place


class CheckoutLauncher(Launcher):
    """It owns no process: they all end with the launcher of `servers`."""

    def __init__(self, servers: SharedServers, place: CheckoutLocation) -> None:
        super().__init__()
        self._shared, self._place = servers, place

    def warm(self, modules: Sequence[str], env: Mapping[str, str] = {}) -> None:
        shared = self._shared
        shared.modules |= dict.fromkeys(modules)
        shared.launcher.warm([__name__, *shared.modules], shared.host(self._place).variables(env))

    def start(self, job: str, *, env: Mapping[str, str] = {}, **team_keys: Any) -> WorkerGroup:
        shared, place = self._shared, self._place
        while True:
            host = shared.host(place)
            self.warm([], env)
            worker_group = shared.launcher.start(
                f"{__name__}:InCheckout", env=host.variables(env), **team_keys
            )
            variables, path = place.variables(env), environment.team_path(env)
            foreign = None if host == place else host.move.checkout
            if all(worker_group.call("enter", place, variables, path, foreign, job)):
                return worker_group
            worker_group.close()
            shared.shareable = False


class InCheckout:
    """A job that moves its rank into a checkout, and then stands for another job."""

    def enter(
        self,
        place: CheckoutLocation,
        variables: dict[str, str],
        path: list[str],
        foreign: str | None,
        job: str,
    ) -> bool:
        """False if the server has imported code from the `foreign` checkout."""
        if foreign and _has_imported(foreign + os.sep):
            return False
        os.chdir(place.cwd)
        os.environ.update(variables)
        sys.path[:] = path
        redirect.install(place.move)
        importlib.invalidate_caches()
        module, _, name = job.partition(":")
        self._job = getattr(importlib.import_module(module), name)()
        return True

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_job"], name)


def _has_imported(folder: str) -> bool:
    # Not getattr, which makes a lazy module import all that it has.
    spaces = (vars(module) for module in list(sys.modules.values()) if hasattr(module, "__dict__"))
    return any(str(space.get("__file__")).startswith(folder) for space in spaces)

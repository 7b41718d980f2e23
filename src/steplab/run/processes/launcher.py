"""Runs jobs on this machine, each in processes of its own.

    coordinator → warm server → keeper → ranks → whatever they start

Forking from a server that has already imported torch makes a case cost milliseconds instead of
seconds. The server is a fresh interpreter that never imports the user's script, which therefore
needs no `__main__` guard. There is one for each environment, as libraries read theirs on loading.
"""

import contextlib
import os
import shutil
import socket
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from steplab.core.errors import CaseFailed, Disrupted
from steplab.run.processes import environment
from steplab.run.processes.launch_config import Affinity, LaunchConfig, NodeShare, WorkerGroupSpec
from steplab.run.processes.server_client import ForkServerClient
from steplab.run.processes.worker_group import LocalWorkerGroup, WorkerGroup

__all__ = ["Launcher", "WorkerGroup"]

_Key = frozenset[tuple[str, str]]
_MOST_SERVERS = 3
_ATTEMPTS = 3
_CACHE_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


class Launcher:
    """Starts teams of ranks. Leaving its `with` ends every process. For one thread at a time."""

    machines = 1

    def __init__(self) -> None:
        self.compile_cache: str | None = None
        """Later teams share a fresh cache of compiled code for as long as this name stays."""
        self._cache: Path | None = None
        self.seat = Affinity()
        """Where later teams are kept."""
        self.alarm: socket.socket | None = None
        """When this has something to read, the calls of later teams raise Abandoned."""
        self._servers: dict[_Key, ForkServerClient] = {}  # the most recently used comes last
        self._modules: dict[_Key, dict[str, None]] = {}
        self._cold: set[_Key] = set()
        self._worker_groups: dict[LocalWorkerGroup, _Key] = {}
        self._latest: LocalWorkerGroup | None = None

    @property
    def lost(self) -> str | None:
        """Why one of its machines can no longer be used."""
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def warm(self, modules: Sequence[str], env: Mapping[str, str] = {}) -> None:
        """Have the server for `env` import these modules. Returns at once; failures are ignored."""
        key = frozenset(env.items())
        self._modules.setdefault(key, {}).update(dict.fromkeys(modules))
        self._server(key)

    def start(
        self,
        job: str,
        *,
        ranks: int = 1,
        nodes: int = 1,
        threads: int = 1,
        env: Mapping[str, str] = {},
        log: Path = Path(os.devnull),
        memory_limit: int | None = None,
        timeout: float | None = None,
    ) -> WorkerGroup:
        """Fork ranks that serve the class `job` (`module:Class`), once the servers are ready.

        `memory_limit` is in bytes for each rank with its descendants, and `timeout` in seconds
        for all calls together. Raises CaseFailed if no server can be started.
        """
        if nodes > self.machines:
            raise CaseFailed("skipped", f"needs {nodes} machines; this run has {self.machines}")
        return self._spread(
            WorkerGroupSpec(job, ranks, threads, env, log, memory_limit, timeout), nodes
        )

    def _spread(self, order: WorkerGroupSpec, nodes: int) -> WorkerGroup:
        return self.start_here(order)

    def start_here(self, order: WorkerGroupSpec, span: NodeShare | None = None) -> LocalWorkerGroup:
        env, log = order.env, order.log
        key = frozenset(env.items())
        strangers = self._latest.family.strangers if self._latest else {}
        try:
            log.parent.mkdir(parents=True, exist_ok=True)
            log.open("ab").close()
            for attempt in range(1, _ATTEMPTS + 1):
                if attempt == _ATTEMPTS:
                    self._cold.add(key)  # An import may be what kills it: leave them to the ranks.
                server = self._server(key)
                plan = self._plan(order, span)
                worker_group = self._latest = LocalWorkerGroup(
                    plan, server.fork(plan), order.memory_limit, order.timeout, self.alarm
                )
                if worker_group.wait_until_started(strangers):
                    self._worker_groups[worker_group] = key
                    return worker_group
                worker_group.close()
                output = server.output().strip()
                self._servers.pop(key).stop()
        except OSError as error:
            raise Disrupted("error", f"could not start the workers: {error}") from error
        self._cold.discard(key)
        cause = output.splitlines()[-1] if output else "the warm server died"
        raise Disrupted("error", f"could not start the workers: {cause}", output or None)

    def close(self) -> None:
        # These run last to first, and all of them even if an interrupt cuts one short.
        with contextlib.ExitStack() as stack:
            stack.callback(self._use_cache, None)
            if self._latest:
                # If its start was interrupted, the request is still with a server that is busy.
                stack.callback(self._latest.close)
            for server in self._servers.values():
                stack.callback(server.stop)
            for worker_group in self._worker_groups:
                stack.callback(worker_group.close)
            self._servers, self._worker_groups, self._latest = {}, {}, None

    def _server(self, key: _Key) -> ForkServerClient:
        server = self._servers.get(key)
        if server is not None and not server.alive:
            server.stop()
            server = None
        self._servers.pop(key, None)
        self._servers[key] = server = server or ForkServerClient(dict(key))
        if key not in self._cold:
            server.load(self._modules.get(key, ()))
        self._retire_servers(keep=key)
        return server

    def _retire_servers(self, keep: _Key) -> None:
        self._worker_groups = {
            worker_group: key
            for worker_group, key in self._worker_groups.items()
            if not worker_group.closed
        }
        idle = [
            key for key in self._servers if key != keep and key not in self._worker_groups.values()
        ]
        for key in idle[: max(len(self._servers) - _MOST_SERVERS, 0)]:
            self._servers.pop(key).stop()

    def _plan(self, order: WorkerGroupSpec, span: NodeShare | None) -> LaunchConfig:
        scratch, env = _temporary(os.urandom(6).hex()), dict(order.env)
        self._use_cache(
            _temporary(f"{self.compile_cache}-{os.getpid()}") if self.compile_cache else None
        )
        if self._cache and not _user_chose_a_cache():
            env.setdefault(_CACHE_VARIABLE, str(self._cache))
        if self.seat.gpus:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(self.seat.gpus)
        return LaunchConfig(
            job=order.job,
            ranks=order.ranks,
            threads=order.threads,
            env=environment.for_team(env, order.ranks, order.threads, scratch, span),
            path=environment.team_path(env),
            cwd=str(Path.cwd()),
            log=order.log.absolute(),
            scratch=scratch,
            span=span,
            cpus=self.seat.cpus,
        )

    def _use_cache(self, folder: Path | None) -> None:
        if self._cache not in (None, folder):
            shutil.rmtree(str(self._cache), ignore_errors=True)
        self._cache = folder


def _user_chose_a_cache() -> bool:
    """Once torch has compiled, or only imported its compiler, it exports its own default."""
    folder = os.environ.get(_CACHE_VARIABLE)
    return folder is not None and not Path(folder).match(f"{tempfile.gettempdir()}/torchinductor_*")


def _temporary(name: str) -> Path:
    return Path(tempfile.gettempdir()).resolve() / f"steplab-{name}"

"""Runs one machine's part of each team, at the word of the allocation's first machine.

Every request but `warm` gets one reply. A request that comes during a call abandons that call.
"""

import socket
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from steplab.core import machine
from steplab.core.errors import CaseFailed
from steplab.run.processes.channel import Channel
from steplab.run.processes.launch_config import NodeShare, WorkerGroupSpec
from steplab.run.processes.launcher import Launcher
from steplab.run.processes.worker_group import CallAbandoned, LocalWorkerGroup

_LOG_TAIL = 1 << 20


class AgentFailure(NamedTuple):
    error: CaseFailed
    echo: bool = False
    """It looks like the effect of a failure on another machine."""


class NodeAgent:
    def __init__(self, sock: socket.socket, launcher: Launcher, interface: str | None) -> None:
        self._line, self._launcher, self._interface = Channel(sock), launcher, interface
        self._worker_groups: dict[int, LocalWorkerGroup] = {}
        self._logs: dict[int, Path] = {}
        launcher.alarm = sock

    def serve(self) -> bool:
        """Returns whether the first machine said goodbye. If not, the link to it was lost."""
        with (
            closing(self._line),
            tempfile.TemporaryDirectory(prefix="steplab-") as self._scratch,
            self._launcher,
            suppress(EOFError),
        ):
            while request := self._line.receive():
                verb, *arguments = request
                reply = getattr(self, verb)(*arguments)
                if verb != "warm":
                    self._line.send(reply)
            return True
        return False

    def name(self) -> str:
        return machine.name()

    def warm(self, modules: Sequence[str], env: Mapping[str, str]) -> None:
        self._launcher.warm(modules, env)

    def start(
        self, worker_group: int, order: WorkerGroupSpec, span: NodeShare | None, cache: str | None
    ) -> AgentFailure | None:
        self._launcher.compile_cache = cache
        if span and span.node:  # the log's folder may not exist here
            self._logs[worker_group] = Path(self._scratch, f"{worker_group}.log")
            order = order._replace(log=self._logs[worker_group])
        try:
            span = span and span._replace(interface=self._interface)
            self._worker_groups[worker_group] = self._launcher.start_here(order, span)
        except CaseFailed as error:
            return AgentFailure(error)
        return None

    def call(self, worker_group: int, spent: float, request: bytes) -> Any:
        own = self._worker_groups[worker_group]
        own.spent = spent  # all machines have one deadline, though some answered earlier
        try:
            return own.exchange(request)
        except CaseFailed as error:
            return AgentFailure(error, own.only_echoed)
        except CallAbandoned:
            return None

    def pause(self, worker_group: int) -> None:
        self._worker_groups[worker_group].pause()

    def close(self, worker_group: int) -> bytes:
        """Returns the end of what the ranks printed, where the first machine does not have it."""
        if own := self._worker_groups.pop(worker_group, None):
            own.close()
        text = b""
        if log := self._logs.pop(worker_group, None):
            with suppress(OSError), log.open("rb") as file:
                file.seek(max(0, log.stat().st_size - _LOG_TAIL))
                text = file.read()
            log.unlink(missing_ok=True)
        return text

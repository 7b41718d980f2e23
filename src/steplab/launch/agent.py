"""Runs one machine's part of each team, at the word of the allocation's first machine.

Every request but `warm` gets one reply. A request that comes during a call abandons that call.
"""

import socket
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from steplab.launch.channel import Channel
from steplab.launch.local import Launcher
from steplab.launch.plan import Order, Span
from steplab.launch.team import Abandoned, LocalTeam
from steplab.spec import machine
from steplab.spec.errors import CaseFailed

_LOG_TAIL = 1 << 20


class Failed(NamedTuple):
    error: CaseFailed
    echo: bool = False
    """It looks like the effect of a failure on another machine."""


class Agent:
    def __init__(self, sock: socket.socket, launcher: Launcher, interface: str | None) -> None:
        self._line, self._launcher, self._interface = Channel(sock), launcher, interface
        self._teams: dict[int, LocalTeam] = {}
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

    def start(self, team: int, order: Order, span: Span | None, cache: str | None) -> Failed | None:
        self._launcher.compile_cache = cache
        if span and span.node:  # the log's folder may not exist here
            self._logs[team] = Path(self._scratch, f"{team}.log")
            order = order._replace(log=self._logs[team])
        try:
            span = span and span._replace(interface=self._interface)
            self._teams[team] = self._launcher.start_here(order, span)
        except CaseFailed as error:
            return Failed(error)
        return None

    def call(self, team: int, spent: float, request: bytes) -> Any:
        own = self._teams[team]
        own.spent = spent  # all machines have one deadline, though some answered earlier
        try:
            return own.exchange(request)
        except CaseFailed as error:
            return Failed(error, own.only_echoed)
        except Abandoned:
            return None

    def pause(self, team: int) -> None:
        self._teams[team].pause()

    def close(self, team: int) -> bytes:
        """Returns the end of what the ranks printed, where the first machine does not have it."""
        if own := self._teams.pop(team, None):
            own.close()
        text = b""
        if log := self._logs.pop(team, None):
            with suppress(OSError), log.open("rb") as file:
                file.seek(max(0, log.stat().st_size - _LOG_TAIL))
                text = file.read()
            log.unlink(missing_ok=True)
        return text

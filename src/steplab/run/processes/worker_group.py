"""The coordinator's side of one case's ranks: calls, the deadline, and the verdict on a failure."""

import contextlib
import math
import os
import pickle
import selectors
import signal
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Self

from steplab.core.errors import CaseFailed
from steplab.run.processes import failures, memory, process_tree, stacks
from steplab.run.processes.channel import Channel, encode
from steplab.run.processes.failures import Failure
from steplab.run.processes.launch_config import LaunchConfig

WAIT_FOR_CAUSE_S = 3.0
# A killed process can be stuck in a driver or a dead file system; the run must still go on.
WAIT_FOR_EXIT_S = 60.0
_LOG_TAIL = 4000


class CallAbandoned(BaseException):
    """Whoever wanted a call's replies has gone. Like an interrupt, it is no result."""


class WorkerGroup(ABC):
    """The processes of one case. `Launcher.start` makes it; leaving its `with` kills them."""

    closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def call(self, method: str, *args: Any) -> list[Any]:
        """Call a method of the job on every rank, and return the replies in rank order.

        Raises CaseFailed once every process of the team is dead.
        """

    @abstractmethod
    def pause(self) -> None:
        """Stop the ranks and what they started, such as loader workers, until the next call."""

    @abstractmethod
    def close(self) -> None:
        """Kill every process, and wait until they are gone."""


class LocalWorkerGroup(WorkerGroup):
    """Ranks on this machine. A call is abandoned as soon as `alarm` has something to read."""

    def __init__(
        self,
        plan: LaunchConfig,
        sockets: list[socket.socket],
        memory_limit: int | None,
        timeout: float | None,
        alarm: socket.socket | None = None,
    ) -> None:
        self._plan, self._memory_limit, self._alarm = plan, memory_limit, alarm
        self._timeout = math.inf if timeout is None else timeout
        self.spent = 0.0
        """Seconds of the time limit that calls have used."""
        self._supervisor = Channel(sockets[0])
        self._channels = [Channel(sock, blocking=False) for sock in sockets[1:]]
        self._oom_kills = memory.oom_kills()
        self._log_start = plan.log.stat().st_size
        self._replies: dict[int, Any] = {}
        self._failures: dict[int, Failure] = {}
        self._paused: dict[int, process_tree.Process] = {}
        self._verdict: CaseFailed | None = None
        self.family = process_tree.ProcessTree(None)

    @property
    def only_echoed(self) -> bool:
        """Whether its failure looks like the effect of one on another machine."""
        return all(failure.echo for failure in self._failures.values())

    def wait_until_started(self, strangers: Mapping[int, int]) -> bool:
        """False if the server or the keeper died first. `strangers` is as for `Family`."""
        try:
            supervisor, *self._ranks = self._supervisor.receive()
        except EOFError:
            return False
        except BaseException:
            self._supervisor.hang_up()
            raise
        self._supervisor.socket.setblocking(False)
        self.family = process_tree.ProcessTree(supervisor, strangers)
        self._memory = memory.MemoryWatch(self._memory_limit, self._ranks, self.family)
        self._selector = selectors.PollSelector()
        for rank, channel in enumerate(self._channels):
            self._selector.register(channel.socket, selectors.EVENT_READ, rank)
        self._selector.register(self._supervisor.socket, selectors.EVENT_READ, None)
        if self._alarm:
            self._selector.register(self._alarm, selectors.EVENT_READ, None)
        return True

    def call(self, method: str, *args: Any) -> list[Any]:
        if self.closed:
            raise self._verdict or CaseFailed("error", "the workers have been stopped")
        request = encode((method, args))
        try:
            return self.exchange(request)
        except BaseException as error:
            self._verdict = error if isinstance(error, CaseFailed) else None
            self.close()
            raise

    def exchange(self, request: bytes) -> list[Any]:
        """A call, after whose failure the team is still to be closed."""
        started = time.monotonic()
        try:
            self.resume()
            return self._exchange(request, started + self._timeout - self.spent)
        finally:
            self.spent += time.monotonic() - started

    def pause(self) -> None:
        if self.closed:
            return
        # One of them may fork before it stops, so look again until nobody is new.
        while fresh := [
            process for process in self.family.members() if process.pid not in self._paused
        ]:
            for process in fresh:
                self._paused[process.pid] = process
                process_tree.send_signal(process, signal.SIGSTOP)

    def resume(self) -> None:
        while self._paused:
            process_tree.send_signal(self._paused.popitem()[1], signal.SIGCONT)

    def close(self) -> None:
        """Have the keeper kill every process, and wait until it has. It then exits by itself."""
        if self.closed:
            return
        self._supervisor.hang_up()
        self._supervisor.socket.settimeout(WAIT_FOR_EXIT_S)
        with contextlib.suppress(OSError):
            while self._supervisor.socket.recv(65536):
                pass
        self.closed = True
        self._paused.clear()
        for channel in (self._supervisor, *self._channels):
            channel.close()
        if self._plan.scratch.exists():  # Neither the keeper nor the server lived to clean up.
            process_tree.kill_marked(self._plan.scratch)
            self._plan.remove_scratch()

    def _exchange(self, request: bytes, deadline: float) -> list[Any]:
        everyone = set(range(len(self._ranks)))
        for channel in self._channels:
            channel.write(request)
        while not self._failures and len(self._replies) < len(everyone):
            self._listen(min(deadline, self._memory.due))
            now = time.monotonic()
            if now >= self._memory.due:
                self._failures = self._memory.check() | self._failures
            if now >= deadline and not self._failures and (busy := everyone - set(self._replies)):
                self._failures = {0: self._hang(busy)}
                raise self._root_cause()
        self._failures = self._memory.check_limit() | self._failures
        if self._failures:
            self._wait_for_cause()
            raise self._root_cause()
        return [self._replies.pop(rank) for rank in sorted(everyone)]

    def _root_cause(self) -> CaseFailed:
        by_rank = {self._plan.first_rank + own: each for own, each in self._failures.items()}
        return failures.root_cause(by_rank, self._plan.all_ranks)

    def _hang(self, busy: set[int]) -> Failure:
        first = self._plan.first_rank
        dumps = stacks.of_living(self._plan, dict(enumerate(self._ranks)))
        by_rank = {first + own: dump for own, dump in dumps.items()}
        waiting = [first + own for own in busy]
        return failures.from_hang(self._timeout, by_rank, waiting, self._plan.all_ranks)

    def _wait_for_cause(self) -> None:
        """A rank can notice that its peer has gone before we hear what happened to the peer."""
        deadline = time.monotonic() + WAIT_FOR_CAUSE_S
        self._listen(0)
        while (
            all(failure.echo for failure in self._failures.values())
            and len(self._failures) < len(self._ranks)
            and time.monotonic() < deadline
        ):
            self._listen(deadline)

    def _listen(self, until: float) -> None:
        """Wait for something to happen, and note all that has."""
        for key in list(self._selector.get_map().values()):
            if key.data is not None:
                writing = selectors.EVENT_WRITE if self._channels[key.data].sending else 0
                self._selector.modify(key.fileobj, selectors.EVENT_READ | writing, key.data)
        for key, _ in self._selector.select(max(until - time.monotonic(), 0)):
            if key.fileobj is self._alarm:
                raise CallAbandoned
            try:
                if key.data is None:
                    self._hear_keeper()
                else:
                    self._hear_rank(key.data)
            except EOFError:
                # For a rank this tells nothing: the keeper knows whether it died, and how.
                self._selector.unregister(key.fileobj)
                if key.data is None:
                    reason = "the process that kept the workers was killed"
                    failure = Failure("error", reason, general=True, outside=True)
                    self._failures.setdefault(0, failure)

    def _hear_rank(self, rank: int) -> None:
        channel = self._channels[rank]
        channel.flush()
        if (payload := channel.read()) is None:
            return
        try:
            message = pickle.loads(payload)
        except Exception as error:
            message = Failure("error", f"its reply could not be read: {error!r}")
        if isinstance(message, Failure):
            self._failures.setdefault(rank, message)
        else:
            (self._replies[rank],) = message

    def _hear_keeper(self) -> None:
        while (payload := self._supervisor.read()) is not None:
            rank, code = pickle.loads(payload)
            with contextlib.suppress(EOFError):
                self._hear_rank(rank)  # What it said before it died is the better account.
            dump = stacks.of_crash(self._plan, rank)
            kernel_killed = memory.oom_kills() > self._oom_kills
            death = failures.from_death(code, dump, self._log_tail(), kernel_killed)
            self._failures.setdefault(rank, death)

    def _log_tail(self) -> str:
        with contextlib.suppress(OSError), self._plan.log.open("rb") as log:
            log.seek(max(self._log_start, log.seek(0, os.SEEK_END) - _LOG_TAIL))
            return log.read(_LOG_TAIL).decode(errors="replace").strip()
        return ""

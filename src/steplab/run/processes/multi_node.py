"""Teams with ranks on several machines. On each, this one too, an agent keeps them."""

import itertools
import math
import pickle
import selectors
import socket
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from steplab.core.errors import CaseFailed, Disrupted, InputError
from steplab.run.processes import node_connections
from steplab.run.processes.agent import AgentFailure, NodeAgent
from steplab.run.processes.allocation import Allocation
from steplab.run.processes.channel import Channel, encode
from steplab.run.processes.launch_config import NodeShare, WorkerGroupSpec
from steplab.run.processes.launcher import Launcher
from steplab.run.processes.rendezvous_stores import (
    FileRendezvousStore,
    RendezvousStore,
    TorchrunRendezvousStore,
)
from steplab.run.processes.worker_group import WAIT_FOR_CAUSE_S, WAIT_FOR_EXIT_S, WorkerGroup

_LONGEST_WAIT_S = 3600.0


def lead(allocation: Allocation | None, board: RendezvousStore | None = None) -> Launcher:
    """On the first machine: waits for the others. Raises InputError."""
    launcher = Launcher()
    if allocation is None or allocation.nodes == 1:
        return launcher
    try:
        board = board or _board(allocation, launcher)
        others = node_connections.receive(board, allocation.nodes)
    except BaseException:
        launcher.close()
        raise
    return MultiNodeLauncher(launcher, others, board.own_address())


def follow(allocation: Allocation, board: RendezvousStore | None = None) -> None:
    """In any other process: serves the first machine until it is done. Raises InputError."""
    if allocation.local_rank:
        return  # a machine's first process starts all of its ranks
    with Launcher() as launcher:
        sock = node_connections.attend(board or _board(allocation, launcher), allocation.node)
        if not NodeAgent(sock, launcher, node_connections.interface_of(sock)).serve():
            raise InputError("lost the link to the allocation's first machine")


def _board(allocation: Allocation, launcher: Launcher) -> RendezvousStore:
    if allocation.started_by == "torchrun":
        return TorchrunRendezvousStore(launcher, allocation.leads)
    return FileRendezvousStore()


class _Node:
    """The line to one agent. Only the reply to the latest request counts."""

    def __init__(self, sock: socket.socket, number: int) -> None:
        self.line, self.name = Channel(sock, blocking=False), f"machine {number}"
        self.lost: str | None = None
        self._owed = 0

    def ask(self, *request: object) -> None:
        self._owed += 1
        self.line.send(request)

    def hear(self) -> list[Any]:
        """The reply in a list, or nothing if it has yet to come."""
        try:
            self.line.flush()
            while not self.lost and (payload := self.line.read()) is not None:
                self._owed -= 1
                if not self._owed:
                    return [pickle.loads(payload)]
        except EOFError as error:
            self.lose(f"lost the link to {self.name}: {str(error) or 'its steplab has ended'}")
        return [AgentFailure(Disrupted("error", self.lost))] if self.lost else []

    def lose(self, reason: str) -> None:
        self.lost = reason
        self.line.close()


def _listen(nodes: Sequence[_Node], until: float) -> Iterator[tuple[_Node, Any]]:
    """Replies as they come, until all have or the time is up."""
    waiting = list(nodes)
    while True:
        for node in list(waiting):
            for reply in node.hear():
                waiting.remove(node)
                yield node, reply
        if not waiting or (left := until - time.monotonic()) <= 0:
            return
        with selectors.PollSelector() as selector:
            for node in waiting:
                writing = selectors.EVENT_WRITE if node.line.sending else 0
                selector.register(node.line.socket, selectors.EVENT_READ | writing)
            selector.select(min(left, _LONGEST_WAIT_S))


class MultiNodeLauncher(Launcher):
    """A team takes the first machines, as many as it asks for."""

    def __init__(self, own: Launcher, others: Sequence[socket.socket], address: str) -> None:
        super().__init__()
        self.machines, self._address = len(others) + 1, address
        ours, theirs = socket.socketpair()
        agent = NodeAgent(theirs, own, node_connections.interface_of(others[0]))
        self._thread = threading.Thread(target=agent.serve, daemon=True)
        self._thread.start()
        self._nodes = [_Node(sock, number) for number, sock in enumerate([ours, *others])]
        self._numbers = itertools.count()
        for node in self._nodes:
            node.ask("name")
        for node, name in _listen(self._nodes, time.monotonic() + node_connections.SILENCE_S):
            node.name += f" ({name})" if isinstance(name, str) else ""

    @property
    def lost(self) -> str | None:
        return next((node.lost for node in self._nodes if node.lost), None)

    def warm(self, modules: Sequence[str], env: Mapping[str, str] = {}) -> None:
        for node in self._nodes:
            node.line.send(("warm", list(modules), dict(env)))

    def _spread(self, order: WorkerGroupSpec, nodes: int) -> WorkerGroup:
        worker_group = _SpanningTeam(next(self._numbers), self._nodes[:nodes], order)
        with node_connections.listen(self._address) as free:
            host = f"[{self._address}]" if ":" in self._address else self._address
            rendezvous = f"tcp://{host}:{free.getsockname()[1]}"
        worker_group.start(rendezvous, self.compile_cache)
        return worker_group

    def close(self) -> None:
        for node in self._nodes:
            node.line.send(None)
            node.line.hang_up()
        self._thread.join()
        for node in self._nodes:
            node.line.close()


class _SpanningTeam(WorkerGroup):
    def __init__(self, number: int, nodes: Sequence[_Node], order: WorkerGroupSpec) -> None:
        self._number, self._nodes, self._order = number, nodes, order
        self._timeout = math.inf if order.timeout is None else order.timeout
        self._spent = 0.0
        self._verdict: CaseFailed | None = None

    def start(self, rendezvous: str, cache: str | None) -> None:
        count, ranks, first = len(self._nodes), self._order.ranks, 0
        for place, node in enumerate(self._nodes):
            own = ranks // count + (place < ranks % count)
            span = NodeShare(place, count, first, ranks, rendezvous, None) if count > 1 else None
            node.ask("start", self._number, self._order._replace(ranks=own), span, cache)
            first += own
        self._gather(math.inf)

    def call(self, method: str, *args: Any) -> list[Any]:
        if self.closed:
            raise self._verdict or CaseFailed("error", "the workers have been stopped")
        request, started = encode((method, args)), time.monotonic()
        for node in self._nodes:
            node.ask("call", self._number, self._spent, request)
        replies = self._gather(started + self._timeout - self._spent + WAIT_FOR_CAUSE_S)
        self._spent += time.monotonic() - started
        return [reply for own in replies for reply in own]

    def pause(self) -> None:
        if not self.closed:
            self._tell_all("pause")

    def close(self) -> None:
        if self.closed:
            return
        self.closed = True
        for node, text in self._tell_all("close").items():
            if text and isinstance(text, bytes):
                with suppress(OSError), self._order.log.open("ab") as log:
                    log.write(f"--- on {node.name}\n".encode() + text)

    def _tell_all(self, verb: str) -> dict[_Node, Any]:
        """A machine that is lost meanwhile fails the next call."""
        for node in self._nodes:
            node.ask(verb, self._number)
        replies = dict(_listen(self._nodes, time.monotonic() + 2 * WAIT_FOR_EXIT_S))
        self._give_up_on(set(self._nodes) - set(replies))
        return replies

    def _gather(self, deadline: float) -> list[Any]:
        try:
            replies = self._replies(deadline)
            if failure := self._cause(replies, overdue=time.monotonic() >= deadline):
                raise failure
        except CaseFailed as error:
            self.close()
            # Ranks can stumble over a cut link before we know of it. Closing has found out.
            lost = next((node.lost for node in self._nodes if node.lost), None)
            known = isinstance(error, Disrupted) or not lost
            self._verdict = error if known else Disrupted("error", lost or "", error.detail)
            raise self._verdict from None
        except BaseException:
            self.close()
            raise
        return [replies[node] for node in self._nodes]

    def _replies(self, deadline: float) -> dict[_Node, Any]:
        """Stops at the first failure, unless its cause may yet be heard from elsewhere."""
        replies: dict[_Node, Any] = {}
        while waiting := [node for node in self._nodes if node not in replies]:
            if (heard := next(_listen(waiting, deadline), None)) is None:
                break
            node, reply = heard
            replies[node] = reply
            if isinstance(reply, AgentFailure) and reply.error.status != "timeout":
                if not reply.echo:
                    break
                deadline = min(deadline, time.monotonic() + WAIT_FOR_CAUSE_S)
        return replies

    def _cause(self, replies: dict[_Node, Any], overdue: bool) -> CaseFailed | None:
        failed = [reply for reply in replies.values() if isinstance(reply, AgentFailure)]
        silent = [node for node in self._nodes if node not in replies]
        if overdue and silent:
            self._give_up_on(silent)
            return Disrupted("timeout", f"timed out after {self._timeout:g} s; {silent[0].lost}")
        if not failed:
            return None
        first = min(failed, key=lambda each: each.echo).error
        details = "\n\n".join(filter(None, (each.error.detail for each in failed)))
        return type(first)(first.status, first.reason, details or None)

    def _give_up_on(self, nodes: Iterable[_Node]) -> None:
        for node in nodes:
            node.lose(f"{node.name} stopped answering: it is down, or the link to it is")

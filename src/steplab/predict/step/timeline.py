"""Plays each rank's program on three clocks: the host, the compute stream and communication.

A step starts with an idle device and ends when all is done, as `bench` times it.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steplab.predict.step.tape import CallRange, CostedCalls
from steplab.sim.events import Array, Contention, TaskGraph

_QUEUE = 1024
"""The launches by which a host can be ahead of its GPU."""
_HOST, _COMPUTE, _COMM = range(3)


class StartTransfer(NamedTuple):
    """Queues a transfer. A rank's n-th Wait for a key ends with the n-th transfer of that key."""

    key: Hashable
    channel: Hashable
    """Transfers on one channel run in turn."""
    seconds: float
    starters: int = 1
    """The simulated ranks that take part. It starts when all have come, and takes the longest."""
    after: Hashable | None = None
    """The Mark that it follows, if not all that the rank has given its device so far."""
    competes: bool = True
    """Whether it slows the compute that runs beside it."""


class WaitForTransfer(NamedTuple):
    """The device waits for a transfer."""

    key: Hashable


class DeviceMark(NamedTuple):
    """Names this point in the device's work."""

    key: Hashable


class HostWork(NamedTuple):
    """Work of the host alone, which may first wait for the device."""

    seconds: float = 0.0
    synchronizes: bool = False


Instruction = CostedCalls | StartTransfer | WaitForTransfer | DeviceMark | HostWork
Program = list[Instruction]


class PlaybackRules(NamedTuple):
    streams: bool
    """False on a CPU, where the host is what computes."""
    contention: float = 0.0
    """The compute time that is lost for each second of communication beside it."""
    alone_speed: float = 1.0


@dataclass(frozen=True)
class Playback:
    lengths: Array
    """The step; with free communication; and with a free host as well."""
    comm: float
    """The mean rank's time in transfers."""
    tapes: dict[CostedCalls, float]
    """How often the mean rank ran each."""

    def extended(self, longer: "Playback", reach: float) -> "Playback":
        """What comes of repeating `reach` times that by which `longer` is longer."""
        tapes = {
            tape: (own := self.tapes.get(tape, 0.0)) + (count - own) * reach
            for tape, count in longer.tapes.items()
        }
        return Playback(
            self.lengths + (longer.lengths - self.lengths) * reach,
            self.comm + (longer.comm - self.comm) * reach,
            tapes,
        )


def play(programs: Sequence[Program], rules: PlaybackRules) -> Playback:
    tasks = _Tasks(rules)
    running = [_Rank(tasks, number).follow(program) for number, program in enumerate(programs)]
    while running:
        before, count = len(tasks.graph), len(running)
        running = [rank for rank in running if next(rank, False)]
        if len(running) == count and len(tasks.graph) == before:
            raise RuntimeError("the simulated ranks wait for each other")
    uses = Counter(
        each for program in programs for each in program if isinstance(each, CostedCalls)
    )
    return Playback(
        tasks.lengths(Contention(len(programs), rules.alone_speed)),
        tasks.comm / len(programs),
        {tape: count / len(programs) for tape, count in uses.items()},
    )


class _Tasks:
    """The graph that all ranks add to."""

    def __init__(self, rules: PlaybackRules) -> None:
        self.rules, self.graph, self.comm = rules, TaskGraph(), 0.0
        self.transfers: dict[tuple[Hashable, int], int] = {}
        self._arrived: dict[tuple[Hashable, int], list[tuple[float, list[int]]]] = defaultdict(list)
        self._rows: list[tuple[float, int]] = []

    def add(self, resource: Hashable, kind: int, seconds: float, after: Sequence[int] = ()) -> int:
        self._rows.append((seconds, kind))
        return self.graph.add(resource, after)

    def arrive(self, start: StartTransfer, turn: int, after: list[int]) -> None:
        arrived = self._arrived[start.key, turn]
        arrived.append((start.seconds, after))
        if len(arrived) == start.starters:
            seconds = max(seconds for seconds, _ in arrived)
            earlier = [task for _, tasks in arrived for task in tasks]
            task = self.add(("channel", start.channel), _COMM, seconds, earlier)
            self.transfers[start.key, turn] = task
            self.comm += seconds * start.starters

    def lengths(self, crowd: Contention) -> Array:
        seconds, kinds = np.array(self._rows).T
        durations = np.stack(
            [seconds, seconds * (kinds != _COMM), seconds * (kinds == _COMPUTE)], 1
        )
        ends = np.array([self.graph.ends(column) for column in durations.T.tolist()]).T
        if crowd.alone == 1:
            return ends.max(0)
        work = np.ones(len(kinds), bool)
        work[list(self.transfers.values())] = False
        return crowd.span((ends - durations)[work], ends[work])


class _Rank:
    def __init__(self, tasks: _Tasks, number: int) -> None:
        self._tasks = tasks
        self._host_name = ("host", number)
        self._device_name = ("device", number) if tasks.rules.streams else self._host_name
        self._host = self._device = -1
        self._marks: dict[Hashable, int] = {}
        self._started: Counter[Hashable] = Counter()
        self._awaited: Counter[Hashable] = Counter()
        self._launched = 0
        self._queue: deque[tuple[int, int]] = deque()

    def follow(self, program: Program) -> Iterator[bool]:
        """Yields whenever it needs another rank to go on first."""
        for each in program:
            if isinstance(each, CostedCalls):
                for stretch in each.stretches:
                    self._run(stretch)
            elif isinstance(each, StartTransfer):
                self._start(each)
            elif isinstance(each, WaitForTransfer):
                self._awaited[each.key] += 1
                while (turn := (each.key, self._awaited[each.key])) not in self._tasks.transfers:
                    yield True
                self._on_device(_COMM, 0.0, [self._tasks.transfers[turn]])
            elif isinstance(each, DeviceMark):
                self._marks[each.key] = self._device
            else:
                self._on_host(each.seconds, [self._device] * each.synchronizes)
        self._on_host(0.0, [self._device])

    def _run(self, stretch: CallRange) -> None:
        self._launched += stretch.launches
        drained = []
        while self._queue and self._launched - self._queue[0][0] > _QUEUE:
            drained = [self._queue.popleft()[1]]
        self._on_host(stretch.lead, drained)
        self._on_device(_COMPUTE, stretch.device, [self._host])
        self._queue.append((self._launched, self._device))
        self._on_host(stretch.host - stretch.lead, [])
        if stretch.waits:
            self._on_host(0.0, [self._device])

    def _start(self, start: StartTransfer) -> None:
        self._started[start.key] += 1
        device = self._device if start.after is None else self._marks[start.after]
        self._tasks.arrive(start, self._started[start.key], [self._host, device])
        # The loss falls beside the transfer, so a rank that only waits for it loses nothing more.
        if lost := start.seconds * self._tasks.rules.contention * start.competes:
            self._on_device(_COMM, lost, [self._host])

    def _on_host(self, seconds: float, after: list[int]) -> None:
        self._host = self._tasks.add(self._host_name, _HOST, seconds, after)

    def _on_device(self, kind: int, seconds: float, after: list[int]) -> None:
        self._device = self._tasks.add(self._device_name, kind, seconds, after)

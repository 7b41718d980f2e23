"""Runs each rank's program on three timelines: the host, the compute stream and communication.

A step starts with an idle device and ends when all work is done, as `bench` times it.
"""

from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from steplab.predict.step.costed_calls import CallRange, CostedCalls
from steplab.sim.events import Array, Contention, TaskGraph

_QUEUE = 1024
"""How many launches a host can be ahead of its GPU."""
_HOST, _COMPUTE, _COMM = range(3)


class StartTransfer(NamedTuple):
    """Queues a transfer. A rank's n-th `WaitForTransfer` for a key waits for its n-th transfer."""

    key: Hashable
    channel: Hashable
    """Transfers on one channel run in turn."""
    seconds: float
    participants: int = 1
    """How many simulated ranks take part. It starts when all have joined, and takes the longest of
    their times."""
    after: Hashable | None = None
    """The `DeviceMark` that it waits for. If None, it waits for all of the device's queued work."""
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


class TimelineRules(NamedTuple):
    streams: bool
    """Whether the device runs asynchronously. False on a CPU, where the host itself computes."""
    contention: float = 0.0
    """The compute time that is lost for each second of communication beside it."""
    alone_speed: float = 1.0


@dataclass(frozen=True)
class SimulatedTimes:
    lengths: Array
    """The step's time as it is, if communication took no time, and if the host took none either."""
    comm: float
    """The mean rank's time in transfers."""
    run_counts: dict[CostedCalls, float]
    """How often each sequence of calls ran, averaged over the ranks."""

    def extended(self, longer: "SimulatedTimes", repeats: float) -> "SimulatedTimes":
        """Extrapolates: adds `repeats` times the difference between `longer` and this step."""
        run_counts = {
            times: (own := self.run_counts.get(times, 0.0)) + (count - own) * repeats
            for times, count in longer.run_counts.items()
        }
        return SimulatedTimes(
            self.lengths + (longer.lengths - self.lengths) * repeats,
            self.comm + (longer.comm - self.comm) * repeats,
            run_counts,
        )


def run_programs(programs: Sequence[Program], rules: TimelineRules) -> SimulatedTimes:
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
    return SimulatedTimes(
        tasks.lengths(Contention(len(programs), rules.alone_speed)),
        tasks.comm / len(programs),
        {times: count / len(programs) for times, count in uses.items()},
    )


class _Tasks:
    """The graph that all ranks add to."""

    def __init__(self, rules: TimelineRules) -> None:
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
        if len(arrived) == start.participants:
            seconds = max(seconds for seconds, _ in arrived)
            earlier = [task for _, tasks in arrived for task in tasks]
            task = self.add(("channel", start.channel), _COMM, seconds, earlier)
            self.transfers[start.key, turn] = task
            self.comm += seconds * start.participants

    def lengths(self, contention: Contention) -> Array:
        seconds, kinds = np.array(self._rows).T
        durations = np.stack(
            [seconds, seconds * (kinds != _COMM), seconds * (kinds == _COMPUTE)], 1
        )
        ends = np.array([self.graph.ends(column) for column in durations.T.tolist()]).T
        if contention.alone == 1:
            return ends.max(0)
        work = np.ones(len(kinds), bool)
        work[list(self.transfers.values())] = False
        return contention.span((ends - durations)[work], ends[work])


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
                for call_range in each.ranges:
                    self._run(call_range)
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

    def _run(self, call_range: CallRange) -> None:
        self._launched += call_range.launches
        drained = []
        while self._queue and self._launched - self._queue[0][0] > _QUEUE:
            drained = [self._queue.popleft()[1]]
        self._on_host(call_range.lead, drained)
        self._on_device(_COMPUTE, call_range.device, [self._host])
        self._queue.append((self._launched, self._device))
        self._on_host(call_range.host - call_range.lead, [])
        if call_range.waits:
            self._on_host(0.0, [self._device])

    def _start(self, start: StartTransfer) -> None:
        self._started[start.key] += 1
        device = self._device if start.after is None else self._marks[start.after]
        self._tasks.arrive(start, self._started[start.key], [self._host, device])
        # The lost compute time overlaps with the transfer, so a rank that only waits loses nothing.
        if lost := start.seconds * self._tasks.rules.contention * start.competes:
            self._on_device(_COMM, lost, [self._host])

    def _on_host(self, seconds: float, after: list[int]) -> None:
        self._host = self._tasks.add(self._host_name, _HOST, seconds, after)

    def _on_device(self, kind: int, seconds: float, after: list[int]) -> None:
        self._device = self._tasks.add(self._device_name, kind, seconds, after)

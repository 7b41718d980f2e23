"""The event simulator: tasks that run on resources and depend on each other.

A resource (a device, a stream, a link) runs its tasks one at a time, in the order in which they
were added. Durations are separate from the graph, so a search builds one graph and times hundreds
of candidates in one numpy pass. A general simulator such as SimPy would run each one separately.
"""

from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class TaskGraph:
    def __init__(self) -> None:
        self._after: list[list[int]] = []
        self._latest: dict[Hashable, int] = {}
        self._waves: list[tuple[Array, Array]] = []

    def __len__(self) -> int:
        return len(self._after)

    def add(self, resource: Hashable, after: Iterable[int] = ()) -> int:
        """Adds a task that waits for the earlier tasks in `after`, and returns its number."""
        task = len(self._after)
        self._after.append([self._latest.get(resource, -1), *after])
        self._latest[resource] = task
        self._waves = []
        return task

    def ends(self, durations: Sequence[float]) -> list[float]:
        """When each task ends, if each starts as soon as it can."""
        ends = [0.0] * (len(self) + 1)  # task -1 is the start of time
        for task, (after, duration) in enumerate(zip(self._after, durations, strict=True)):
            ends[task] = max([ends[earlier] for earlier in after]) + duration
        return ends[:-1]

    def ends_of_many(self, durations: Array) -> Array:
        """`ends` for each column of a table with a row for each task."""
        self._waves = self._waves or self._sort_into_waves()
        ends = np.zeros((len(self) + 1, durations.shape[1]))
        for tasks, after in self._waves:
            ends[tasks] = np.maximum.reduce(ends.take(after, 0)) + durations.take(tasks, 0)
        return ends[:-1]

    def _sort_into_waves(self) -> list[tuple[Array, Array]]:
        """Groups the tasks so that each group depends only on earlier groups, with their
        dependencies."""
        depth = np.array(self.ends([1] * len(self)))
        width = max(map(len, self._after))
        after = np.array([each + [-1] * (width - len(each)) for each in self._after])
        tasks = np.argsort(depth, kind="stable")
        after = after[tasks].T
        edges = [0, *(np.flatnonzero(np.diff(depth[tasks])) + 1).tolist(), len(self)]
        return [(tasks[a:b], after[:, a:b].copy()) for a, b in pairwise(edges)]


class Contention:
    """Models workers that slow each other, as ranks on shared cores or memory do.

    The given durations are those with every worker busy. A worker alone is `alone_speed` times
    faster, and each further busy worker adds the same delay. All busy workers run at the same
    speed, so the order of events stays as simulated, and only the time axis is stretched. Messages
    are stretched with it.
    """

    def __init__(self, workers: int, alone_speed: float) -> None:
        self.alone = 1 / alone_speed if workers > 1 else 1.0
        self.further = (1 - self.alone) / max(1, workers - 1)

    def span(self, starts: Array, ends: Array) -> Array:
        """When the last of the workers' tasks really ends, for each column."""
        last = ends.max(0)
        if self.alone == 1:
            return last
        work = (ends - starts).sum(0)
        starts, ends = np.sort(starts.T), np.sort(ends.T)
        idle = starts[:, 0] + np.maximum(0, starts[:, 1:] - ends[:, :-1]).sum(1)
        return idle + self.together(last - idle, work)

    def together(self, busy: Array, work: Array) -> Array:
        """The real length of a period `busy` in which some worker always runs, and which holds
        `work` seconds of tasks in total."""
        return self.alone * busy + self.further * (work - busy)

    def real_times(self, starts: Array, ends: Array) -> tuple[Array, Array]:
        """When each of the workers' tasks really starts and ends."""
        times = np.concatenate([starts, ends])
        order = np.argsort(times, kind="stable")
        changes = np.where(order < len(starts), 1, -1)
        busy = np.cumsum(changes) - changes
        time_scale = np.where(busy > 0, self.alone + self.further * (busy - 1), 1.0)
        times[order] = np.cumsum(np.diff(times[order], prepend=0) * time_scale)
        return times[: len(starts)], times[len(starts) :]

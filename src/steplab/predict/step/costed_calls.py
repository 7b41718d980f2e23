"""Calls with their host and device times, merged into ranges to keep the simulation small.

Between two points at which a rank communicates or waits, any number of calls behave like one. The
host takes some time, the device takes some time, and the device starts with some delay. The
simulator gets those three figures for each range, instead of a task for each kernel.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from steplab.sim.events import Array

PHASES = ("data", "forward", "backward", "gradients", "optimizer")
CALL = np.dtype(
    [
        ("operator", np.int64),  # its index in `CostTable.items`
        ("phase", np.int64),
        ("seconds", float),
        ("launches", np.int64),
        ("before", float),  # host time until its first launch is made,
        ("during", float),  # from there to its last,
        ("after", float),  # and from there on
        ("waits", bool),
    ]
)
_RANGE_LAUNCHES = 128
"""The launches in one range. It must be small compared with the depth of the launch queue."""


class CallRange(NamedTuple):
    host: float
    lead: float
    """The shortest delay after the host's start from which the device runs without a pause."""
    device: float
    launches: int
    waits: bool


class CostedCalls:
    def __init__(self, calls: Array) -> None:
        self.calls = calls

    def __getitem__(self, which: slice | Array) -> "CostedCalls":
        return CostedCalls(self.calls[which])

    def __len__(self) -> int:
        return len(self.calls)

    @property
    def host(self) -> Array:
        return self.calls["before"] + self.calls["during"] + self.calls["after"]

    def part(self, share: float) -> "CostedCalls":
        """The same calls on a share of their elements, as when an optimizer steps one shard."""
        calls = self.calls.copy()
        launches = np.ceil(calls["launches"] * share)
        calls["during"] *= np.maximum(0, launches - 1) / np.maximum(1, calls["launches"] - 1)
        calls["launches"] = launches
        calls["seconds"] *= share
        return CostedCalls(calls)

    @cached_property
    def ranges(self) -> list[CallRange]:
        calls, host = self.calls, self.host
        if not len(calls):
            return []
        seconds, launches = calls["seconds"], calls["launches"]
        host_start, device_start = np.cumsum(host) - host, np.cumsum(seconds) - seconds
        first = host_start + calls["before"] - device_start
        last = first + calls["during"] - seconds * (1 - 1 / np.maximum(1, launches))
        needed = np.where(launches > 0, np.maximum(first, last), -np.inf)
        batch = (np.cumsum(launches) - launches) // _RANGE_LAUNCHES
        starts = np.flatnonzero(np.append(True, (np.diff(batch) > 0) | calls["waits"][:-1]))
        hosts = np.add.reduceat(host, starts)
        leads = np.maximum.reduceat(needed, starts) - (host_start - device_start)[starts]
        columns = (
            hosts,
            np.clip(leads, 0, hosts),
            np.add.reduceat(seconds, starts),
            np.add.reduceat(launches, starts),
            np.logical_or.reduceat(calls["waits"], starts),
        )
        return list(map(CallRange, *(column.tolist() for column in columns)))

"""Places the ranks on nodes, which decides the time of a transfer between them.

As in the Trainer's mesh, consecutive ranks form one replica's pipeline, and fill one node after
another.
"""

import math
from collections.abc import Collection, Hashable

from steplab.core.setup import Setup
from steplab.predict.kernels import HardwareCosts
from steplab.predict.step.timeline import (
    HostWork,
    Program,
    StartTransfer,
    TimelineRules,
    WaitForTransfer,
)
from steplab.sim.hardware.profile import HardwareProfile

# These two values are assumed, because no public timing isolates them.
_GPU_CONTENTION = 0.15  # NCCL's kernels take about that share of the multiprocessors
_CALL_SECONDS = 40e-6  # the host's part of a collective or a message

_SMALL = 64
"""Bytes of a message that only carries a few numbers."""


def nodes_for(profile: HardwareProfile, ranks: int) -> int:
    """The number of nodes that this many ranks need. Ranks on a CPU share one."""
    return math.ceil(ranks / profile.datasheet.per_node) if profile.device == "cuda" else 1


class Cluster:
    def __init__(self, costs: HardwareCosts, setup: Setup) -> None:
        self.costs, self.dp, self.pp = costs, setup.dp, setup.pp
        self.gpu = costs.profile.device == "cuda"
        self.per_node = setup.ranks_per_node
        self._threads = setup.threads or costs.profile.threads or 1

    @property
    def slowdown(self) -> float:
        """How many times longer an operator takes while all ranks compute."""
        return self._slowdown(self.per_node)

    @property
    def rules(self) -> TimelineRules:
        one_stage = math.ceil(self.per_node / self.pp)
        return TimelineRules(
            self.gpu, self._contention(), self.slowdown / self._slowdown(one_stage)
        )

    def _slowdown(self, ranks: int) -> float:
        """With more ranks than a CPU's profile has measured, the ranks share the cores."""
        profile = self.costs.profile
        if self.gpu:
            return self.costs.slowdown(ranks)
        cores, measured = profile.datasheet.multiprocessors, max([1, *profile.slowdown])
        oversubscription = max(cores, ranks * self._threads) / max(cores, measured * self._threads)
        return self.costs.slowdown(ranks) * max(1.0, oversubscription)

    def _contention(self) -> float:
        """See `TimelineRules.contention`. On a CPU, Gloo slows compute unless it has
        spare cores."""
        profile = self.costs.profile
        if profile.contention is not None:
            return profile.contention
        if self.gpu:
            return _GPU_CONTENTION
        spare = profile.datasheet.multiprocessors / self.per_node - self._threads
        return min(1.0, max(0.0, 1 - spare))

    def across(self, kind: str, size: float, stage: int = 0) -> float:
        """Seconds of a collective over the replicas, among the ranks of one stage."""
        first, last = stage, stage + (self.dp - 1) * self.pp
        nodes = min(self.dp, last // self.per_node - first // self.per_node + 1)
        return self.costs.collective(kind, size, self.dp, nodes)

    def among(self, kind: str, size: float, stages: Collection[int]) -> float:
        """Seconds of a collective over some ranks of a pipeline, in the worst-placed replica."""
        return self.costs.collective(kind, size, len(stages), self.nodes_of(stages))

    def everywhere(self, kind: str, size: float = _SMALL) -> float:
        ranks = self.dp * self.pp
        return self.costs.collective(kind, size, ranks, math.ceil(ranks / self.per_node))

    def nodes_of(self, stages: Collection[int]) -> int:
        if self.per_node == self.dp * self.pp:
            return 1
        replicas = range(min(self.dp, self.per_node))  # further replicas repeat these places
        starts = {replica * self.pp % self.per_node for replica in replicas}
        return max(len({(start + stage) // self.per_node for stage in stages}) for start in starts)

    def queued(self, start: StartTransfer) -> Program:
        """A transfer that overlaps with later work. On a CPU its time includes the host's call."""
        return [HostWork(_CALL_SECONDS), start] if self.gpu else [start]

    def blocking(self, channel: Hashable, seconds: float, participants: int = 1) -> Program:
        """A transfer that the device waits for before it goes on."""
        start = StartTransfer(("at once", channel), channel, seconds, participants, competes=False)
        return [*self.queued(start), WaitForTransfer(start.key)]

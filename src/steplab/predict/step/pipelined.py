"""The programs of a pipeline's ranks, as the Trainer runs them.

Each rank runs the schedule, averages its gradients over the replicas, sums the gradients of tied
weights, and steps the optimizer.
"""

from collections import defaultdict
from functools import cache
from itertools import pairwise

from steplab.core.precisions import PRECISIONS
from steplab.core.setup import Setup
from steplab.predict.recorded_step import RecordedParameter
from steplab.predict.step.cluster import Cluster
from steplab.predict.step.cost_table import CostedRecording, CostTable
from steplab.predict.step.costed_calls import PHASES
from steplab.predict.step.partition import SegmentPartition
from steplab.predict.step.replicas import ReplicaTransfers
from steplab.predict.step.sharded import SimulatedUnit
from steplab.predict.step.timeline import HostWork, Program, StartTransfer, WaitForTransfer
from steplab.sim.costs import ACTION_SECONDS
from steplab.sim.planner import PlannerChoice
from steplab.sim.schedules import Action, actions


class PipelinedStep:
    def __init__(
        self,
        costed: CostedRecording,
        cost_table: CostTable,
        cluster: Cluster,
        setup: Setup,
        partition: SegmentPartition,
        choice: PlannerChoice,
    ) -> None:
        self._costed, self._cluster, self._setup = costed, cluster, setup
        self._partition, self._choice = partition, choice
        self._update = costed.update(setup.accum or 1)
        self._trains = setup.mode != "infer"
        self._spans = list(pairwise([0, *choice.cuts, len(costed.recording.segments)]))
        ranks = range(setup.pp)
        self._held = [partition.parameters(self._spans[rank :: setup.pp]) for rank in ranks]
        self._action = cache(self._write_action)
        tied = self._tied()
        self._around = [
            self._ends(rank, ReplicaTransfers(cost_table, cluster, rank), tied) for rank in ranks
        ]

    def lengths(self, micro_batches: int) -> tuple[int, int]:
        """Two small numbers of micro-batches, from which a long schedule can be extrapolated. They
        differ by whole periods of its steady state."""
        order, ranks = self._choice.order, self._setup.pp
        period = order.loop_batch if order.loops > 1 else 1
        extra = -(-max(ranks, 4) // period) * period
        short = 2 * extra + micro_batches % period
        return short, short + extra

    def programs(self, micro_batches: int) -> list[Program]:
        choice = self._choice
        rows = actions(
            choice.order, self._setup.pp, micro_batches, choice.split, trains=self._trains
        )
        return [
            [*head, *(each for action in row for each in self._of(action)), *tail]
            for row, (head, tail) in zip(rows, self._around, strict=True)
        ]

    def peak_bytes(self) -> list[float]:
        """The planner's figure, unless the reduction or the optimizer needs more."""
        recording, partition = self._costed.recording, self._partition
        update = self._update.places["peak"].max(initial=0)
        update -= sum(each.gradient_bytes for each in recording.parameters)
        per_byte = max(self._setup.dp > 1, partition.kept * update / partition.trained_bytes)
        peaks = []
        for held, planned in zip(self._held, self._choice.rank_memory, strict=True):
            trained = sum(each.bytes for each in held if each.trained and self._trains)
            frozen = sum(each.bytes for each in held) - trained
            at_end = frozen + trained * (partition.resident_factor + per_byte)
            peaks.append(max(planned, at_end) + recording.buffer_bytes / self._setup.pp)
        return peaks

    def _of(self, action: Action) -> Program:
        return self._action(action.kind, action.stage, min(action.micro_batch, 1))

    def _write_action(self, kind: str, stage: int, micro_batch: int) -> Program:
        calls = self._costed.micro_batch(micro_batch)
        start, end = self._spans[stage]
        chosen = (start <= calls.places["segment"]) & (calls.places["segment"] < end)
        chosen &= (calls.times.calls["phase"] == PHASES.index("backward")) == (kind != "F")
        if kind in "IW":
            chosen &= calls.places["weights_only"] == (kind == "W")
        work: Program = [HostWork(ACTION_SECONDS), calls.times[chosen]]
        if kind == "W":
            return work
        way = 1 if kind == "F" else -1
        if 0 <= stage - way < len(self._spans):
            work.insert(1, WaitForTransfer((stage - way, stage)))
        if 0 <= stage + way < len(self._spans):
            work.append(self._message(stage, stage + way))
        return work

    def _message(self, sender: int, receiver: int) -> StartTransfer:
        """Each tensor is a message of its own."""
        segment = self._costed.recording.segments[self._spans[max(sender, receiver)][0] - 1]
        ranks = (sender % self._setup.pp, receiver % self._setup.pp)
        size = segment.sent_bytes / max(1, segment.sent_tensors)
        seconds = self._cluster.costs.send(size, self._cluster.nodes_of(ranks) > 1)
        return StartTransfer(
            (sender, receiver), ranks, segment.sent_tensors * seconds, competes=False
        )

    def _tied(self) -> dict[tuple[int, ...], list[RecordedParameter]]:
        """The weights that several ranks hold, by their holders."""
        holders: dict[RecordedParameter, list[int]] = defaultdict(list)
        for rank, held in enumerate(self._held):
            for parameter in held:
                holders[parameter].append(rank)
        tied = defaultdict(list)
        for parameter, ranks in holders.items():
            if len(ranks) > 1 and parameter.trained and self._trains:
                tied[tuple(ranks)].append(parameter)
        return tied

    def _ends(
        self,
        rank: int,
        transfers: ReplicaTransfers,
        tied: dict[tuple[int, ...], list[RecordedParameter]],
    ) -> tuple[Program, Program]:
        """What a rank does before the schedule, and after it."""
        setup, cluster, held = self._setup, self._cluster, self._held[rank]
        head: Program = []
        tail: Program = []
        sharded = setup.shard == "fsdp" and setup.dp > 1
        if sharded:  # a stage bypasses FSDP's hooks, so it gathers all weights once in a step
            unit = SimulatedUnit(held, transfers)
            head = [unit.hook, *unit.gather(), *unit.arrival()]
            tail = [unit.hook, *unit.scatter(adds=False), *unit.scattered()] * self._trains
        # The last stage broadcasts the loss. It has it already, so only the other ranks wait.
        tail += [HostWork(cluster.among("broadcast", 48, range(setup.pp)), rank < setup.pp - 1)]
        if setup.dp > 1 and self._trains:
            tail += [] if sharded else transfers.flat(held)
            tail += transfers.finish(held, self._costed.recording.buffer_bytes / setup.pp)
        for holders, weights in tied.items():
            sizes = [8 * len(weights), *(each.bytes * self._partition.kept for each in weights)]
            for number, size in enumerate(sizes if rank in holders else ()):
                seconds = cluster.among("all_reduce", size, holders)
                tail += cluster.blocking(("tied", holders), seconds, len(holders))
                tail += [HostWork(synchronizes=True)] * (number == 0)
        if self._trains and (setup.clip_norm or PRECISIONS[setup.precision].first_loss_scale):
            tail += cluster.blocking("all ranks", cluster.everywhere("all_reduce"), setup.pp)
        stepped = sum(each.bytes for each in held if each.trained) / self._partition.trained_bytes
        return head, [*tail, self._update.times.part(min(1, stepped) * self._partition.kept)]

"""The program of a rank that holds the whole model, alone or under DDP, as the Trainer runs it."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from steplab.core.setup import Setup
from steplab.predict.recorded_step import RecordedParameter
from steplab.predict.step.buckets import form_buckets, replicated
from steplab.predict.step.cluster import Cluster
from steplab.predict.step.cost_table import CostedPass, CostedRecording, CostTable
from steplab.predict.step.timeline import HostWork, Program, StartTransfer, WaitForTransfer
from steplab.sim.events import Array

_TOTALS_SECONDS = 100e-6
"""The host's time to pack the loss and the flags of used parameters, and to unpack them."""


class ReplicaTransfers:
    """A rank's transfers with the ranks of the same stage in the other replicas. Only `simulated`
    of the replicas are simulated; the rest are assumed to do the same."""

    def __init__(self, cost_table: CostTable, cluster: Cluster, stage: int = 0, simulated: int = 1):
        self.cost_table, self.cluster = cost_table, cluster
        self._stage, self._simulated = stage, simulated

    def start(self, key: object, kind: str, size: float, after: object = None) -> Program:
        seconds = self.cluster.across(kind, size, self._stage)
        return self.cluster.queued(StartTransfer(key, self._stage, seconds, self._simulated, after))

    def blocking(self, kind: str, size: float) -> Program:
        seconds = self.cluster.across(kind, size, self._stage)
        return self.cluster.blocking(self._stage, seconds, self._simulated)

    def flat(self, parameters: Sequence[RecordedParameter]) -> Program:
        """Copies the gradients into one tensor for each dtype, divides it and reduces it."""
        sizes: Counter[str] = Counter()
        for parameter in replicated(parameters):
            sizes[parameter.dtype] += parameter.bytes
        program: Program = []
        for size in sizes.values():
            program.append(self.cost_table.copies("flatten gradients", [2 * size] * 2))
            program += self.blocking("all_reduce", size)
        return program

    def finish(self, parameters: Sequence[RecordedParameter], buffer_bytes: float) -> Program:
        """The transfers after the dense gradients: the loss, sparse gradients and buffers."""
        program = [HostWork(_TOTALS_SECONDS), *self.blocking("all_reduce", 8 * len(parameters))]
        if any(each.ready < 0 for each in replicated(parameters)):
            program.append(HostWork(synchronizes=True))
        apart = [each for each in parameters if each.gradient_bytes and (each.local or each.sparse)]
        program.append(
            self.cost_table.copies("divide gradient", (2 * p.gradient_bytes for p in apart))
        )
        if sparse := [each for each in apart if not each.local]:
            program += [*self.blocking("all_reduce", 8 * len(sparse)), HostWork(synchronizes=True)]
        for table in sparse:
            if self.cluster.gpu:  # NCCL reduces dense tensors only
                program.append(self.cost_table.copies("densify gradient", [table.bytes] * 2))
                program += [*self.blocking("all_reduce", table.bytes), HostWork(synchronizes=True)]
            else:
                program += self.blocking("all_gather", table.gradient_bytes * self.cluster.dp)
        if buffer_bytes:
            program.append(self.cost_table.copies("pack buffers", [2 * buffer_bytes] * 2))
            program += self.blocking("broadcast", buffer_bytes)
        return program

    def with_transfers(self, calls: CostedPass, before: Mapping[int, Program]) -> Program:
        """The calls, with the workload's own collectives and with `before[i]` ahead of call i."""
        breaks: dict[int, Program] = defaultdict(list)
        for number, (index, own) in enumerate(calls.collectives.items()):
            if index in calls.awaited:
                breaks[index + 1] += self.start(("own", number), own.kind, own.bytes)
                breaks[calls.awaited[index]].append(WaitForTransfer(("own", number)))
            else:
                breaks[index + 1] += self.blocking(own.kind, own.bytes)
        program: Program = []
        for start, stop in pairwise([0, *sorted({*before, *breaks, len(calls.times)})]):
            program += [calls.times[start:stop], *breaks[stop], *before.get(stop, [])]
        return program


def opening(cluster: Cluster, setup: Setup, simulated: int) -> Program:
    if not setup.barrier or setup.ranks == 1:
        return []
    barrier = cluster.blocking("all ranks", cluster.everywhere("barrier"), simulated)
    return [*barrier, HostWork(synchronizes=True)]


class ReplicatedStep:
    def __init__(
        self, costed: CostedRecording, transfers: ReplicaTransfers, setup: Setup, accum: int
    ) -> None:
        self._costed, self._transfers, self._accum = costed, transfers, accum
        self._parameters = costed.recording.parameters
        self._reduces = setup.dp > 1 and setup.mode != "infer"
        self._bucketed = self._reduces and setup.allreduce == "buckets"
        self._first = transfers.with_transfers(costed.first, {})
        self._later = transfers.with_transfers(costed.later, {})
        self._closing = self._later if accum > 1 else self._first
        if self._bucketed:
            self._closing = self._overlapped(setup.bucket_mb)
        self._end: Program = []
        if self._reduces:
            self._end += [] if self._bucketed else transfers.flat(self._parameters)
            self._end += transfers.finish(self._parameters, costed.recording.buffer_bytes)
        elif setup.dp > 1:
            self._end += transfers.blocking("all_reduce", 8)
        self._end += transfers.with_transfers(costed.update(accum), {})

    def program(self, micro_batches: int) -> Program:
        opening = self._first + self._later * (micro_batches - 2) if micro_batches > 1 else []
        return opening + self._closing + self._end

    def _ready(self, parameter: RecordedParameter) -> int:
        """The call of the last micro-batch that completes the parameter's gradient."""
        return parameter.ready_later if self._accum > 1 else parameter.ready

    def _overlapped(self, bucket_mb: float) -> Program:
        """The last micro-batch under DDP. Each gradient is copied into its bucket, and full buckets
        are all-reduced in order while the backward pass goes on."""
        calls = self._costed.micro_batch(self._accum - 1)
        buckets = form_buckets(self._parameters, bucket_mb)
        before: dict[int, Program] = defaultdict(list)
        due = min((self._ready(p) for p in self._parameters if p.ready >= 0), default=-1)
        for bucket in buckets:
            due = max(due, *map(self._ready, bucket))
            sizes = [each.bytes for each in bucket]
            before[due + 1] += [
                self._transfers.cost_table.copies("copy to bucket", (2 * size for size in sizes)),
                *self._transfers.start("bucket", "all_reduce", sum(sizes)),
            ]
        return self._transfers.with_transfers(calls, before) + [WaitForTransfer("bucket")] * len(
            buckets
        )

    def peak_bytes(self) -> float:
        costed, accum = self._costed, self._accum
        dense = replicated(self._parameters) if self._reduces else []
        # The buckets, or the flat tensor; in the end the gradients are views of them.
        gathered = sum(each.bytes for each in dense)
        own = sum(each.gradient_bytes for each in dense)
        passes = [costed.micro_batch(index).places for index in range(min(accum, 2))]
        peaks = [each["peak"] for each in passes]
        if self._bucketed:
            freed = running_total(len(peaks[-1]), {p: self._ready(p) + 1 for p in dense})
            peaks = [each + gathered for each in (*peaks[: accum - 1], peaks[-1] - freed)]
        else:
            peaks.append(passes[-1]["after"][-1:] + gathered)
        peaks.append(costed.update(accum).places["peak"] + gathered - own)
        return costed.recording.resident_bytes + np.concatenate(peaks).max(initial=0)


def running_total(length: int, starts: Mapping[RecordedParameter, int]) -> Array:
    """For each call, the total bytes of the gradients whose index in `starts` it has reached."""
    steps = np.zeros(length + 1)
    np.add.at(steps, list(starts.values()), [each.gradient_bytes for each in starts])
    return np.cumsum(steps[:-1])

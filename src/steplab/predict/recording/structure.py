"""Finds where a micro-batch's calls lie in the model: modules, FSDP's units, a pipeline's cuts."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from steplab.predict.recorded_step import RecordedCall, RecordedMicroBatch, Segment, UnitSpan
from steplab.predict.recording.memory import StorageRecord
from steplab.predict.recording.operator_log import ACCUMULATE, OperatorLogEntry


@dataclass(slots=True)
class ModuleCall:
    """One call of a module, which made the entries from `start` to before `stop`."""

    module: int
    start: int
    stop: int = 0


@dataclass
class RecordedPass:
    """The log of one micro-batch."""

    entries: list[OperatorLogEntry]
    module_calls: list[ModuleCall] = field(default_factory=list)
    """In the order of their starts, the outer ones first."""
    ready: dict[int, int] = field(default_factory=dict)
    """For each parameter, the entry that completed its gradient."""
    kept: set[StorageRecord] = field(default_factory=set)
    """The storages that the forward pass created and kept for the backward pass."""


class CallStructure:
    def __init__(
        self,
        recorded: RecordedPass,
        names: Sequence[str],
        cuttable: Set[int],
        weights: Set[StorageRecord],
    ) -> None:
        """`cuttable` are the modules before which a pipeline may be cut."""
        self._recorded, self._entries = recorded, recorded.entries
        self._forward = [entry for entry in recorded.entries if entry.phase == "forward"]
        self._origins = self._find_origins()
        self._from_weights, self._weight_calls = _weight_side(self._forward, weights)
        self._starts = self._find_cuts(names, cuttable)
        positions = list(self._starts)
        self._segments = [bisect_right(positions, origin) - 1 for origin in self._origins]

    def _find_origins(self) -> list[int]:
        """For each entry, the forward entry that it is, or that it differentiates."""
        count = len(self._forward)
        numbers = [entry.node for entry in self._forward]
        origins = list(range(count))
        for entry in self._entries[count:]:
            found = min(bisect_right(numbers, entry.node), count - 1)
            origins.append(found if entry.node >= 0 else origins[-1])
        return origins

    def _find_cuts(self, names: Sequence[str], cuttable: Set[int]) -> dict[int, list[str]]:
        starts: dict[int, list[str]] = {0: [""]}
        runs: dict[int, int] = defaultdict(int)
        for module_call in self._recorded.module_calls:
            runs[module_call.module] += 1
            if module_call.start >= module_call.stop or not module_call.start:
                continue
            if module_call.module in cuttable or module_call.start in starts:
                run = runs[module_call.module]
                label = names[module_call.module] + (f"@{run}" if run > 1 else "")
                starts.setdefault(module_call.start, []).append(label)
        return starts

    def micro_batch(self, base: int, units: Mapping[int, int]) -> RecordedMicroBatch:
        """`base` is subtracted from each call's memory. `units` has the FSDP unit of each block."""
        late = self._weights_only()
        calls = [
            call_of(entry, base, self._entries[origin].module, segment, index in late)
            for index, (entry, origin, segment) in enumerate(
                zip(self._entries, self._origins, self._segments, strict=True)
            )
        ]
        return RecordedMicroBatch(calls, self._spans(units), self._awaited())

    def _awaited(self) -> dict[int, int]:
        awaited = {}
        pending: dict[StorageRecord, int] = {}
        for index, entry in enumerate(self._entries):
            for storage in entry.reads if pending and entry.top != "aten::detach" else ():
                if storage in pending:
                    awaited[pending.pop(storage)] = index
            if entry.overlaps:
                pending[entry.reads[0]] = index
        return awaited

    def _spans(self, units: Mapping[int, int]) -> list[UnitSpan]:
        count = len(self._forward)
        module_calls = [
            v for v in self._recorded.module_calls if v.module in units and v.start < v.stop
        ]
        spans = [UnitSpan(0, 0, count, False)]
        spans += [
            UnitSpan(units[module_call.module], module_call.start, module_call.stop, False)
            for module_call in module_calls
        ]
        if count == len(self._entries):
            return spans
        starts = [module_call.start for module_call in module_calls]
        reach: dict[int, list[int]] = {}
        for index, origin in enumerate(self._origins[count:], count):
            if (at := bisect_right(starts, origin) - 1) >= 0 and origin < module_calls[at].stop:
                reach.setdefault(at, [index, index])[1] = index + 1
        spans.append(UnitSpan(0, count, len(self._entries), True))
        return spans + [
            UnitSpan(units[module_calls[at].module], a, b, True) for at, (a, b) in reach.items()
        ]

    def _weights_only(self) -> set[int]:
        """The backward entries whose results are needed only for the gradients of weights."""
        late: set[int] = set()
        users: dict[StorageRecord, list[int]] = defaultdict(list)
        towards: set[int] = set()
        for index in range(len(self._entries) - 1, len(self._forward) - 1, -1):
            entry = self._entries[index]
            if entry.repeated:
                continue
            if entry.top == ACCUMULATE or self._origins[index] in self._weight_calls:
                towards.add(index)
                late.add(index)
            elif not entry.writes:
                continue  # a view stands for its base
            elif (needs := [user for storage in entry.writes for user in users[storage]]) and all(
                user in towards or (user in late and self._entries[user].node == entry.node)
                for user in needs
            ):
                late.add(index)
            for storage in entry.reads:
                users[storage].append(index)
        return late

    def segments_using(self) -> dict[StorageRecord, tuple[int, ...]]:
        found: dict[StorageRecord, dict[int, None]] = defaultdict(dict)
        for entry, segment in zip(self._forward, self._segments, strict=False):
            for storage in entry.reads:
                found[storage][segment] = None
        return {storage: tuple(segments) for storage, segments in found.items()}

    def used_outside(self, owners: Mapping[StorageRecord, int]) -> set[StorageRecord]:
        """The weights that the forward pass uses outside a call of their own module."""
        inside: dict[int, set[int]] = defaultdict(set)
        modules = set(owners.values())
        for module_call in self._recorded.module_calls:
            if module_call.module in modules:
                inside[module_call.module].update(range(module_call.start, module_call.stop))
        return {
            storage
            for index, entry in enumerate(self._forward)
            for storage in entry.reads
            if storage in owners and index not in inside[owners[storage]]
        }

    def segments(self, given: Set[StorageRecord]) -> list[Segment]:
        """`given` are the storages that existed before the pass: weights, buffers and the batch."""
        count = len(self._starts)
        sent, tensors, kept = [0] * count, [0] * count, [0] * count
        created: dict[StorageRecord, int] = {}
        for entry, segment in zip(self._forward, self._segments, strict=False):
            for storage in entry.writes:
                if storage not in given:
                    created.setdefault(storage, segment)
        used = self.segments_using()
        for storage, first in created.items():
            kept[first] += storage.bytes * (storage in self._recorded.kept)
            if storage not in self._from_weights and not storage.host:
                for segment in range(first, max(used.get(storage, (first,)))):
                    sent[segment] += storage.bytes
                    tensors[segment] += 1
        working = self._working_bytes()
        return [
            Segment(names[0], sent[i], tensors[i], kept[i], working[i], tuple(names[1:]))
            for i, names in enumerate(self._starts.values())
        ]

    def _working_bytes(self) -> list[int]:
        """Each segment's temporary memory: its peak, minus the larger of its start and its end."""
        runs: dict[tuple[int, str], list[OperatorLogEntry]] = defaultdict(list)
        for entry, segment in zip(self._entries, self._segments, strict=True):
            runs[segment, entry.phase].append(entry)
        working = [0] * len(self._starts)
        for (segment, _), entries in runs.items():
            ends = max(entries[0].peak - entries[0].allocated, entries[-1].after)
            working[segment] = max(working[segment], max(e.peak for e in entries) - ends)
        return working


def call_of(
    entry: OperatorLogEntry,
    base: int,
    module: int = 0,
    segment: int = -1,
    weights_only: bool = False,
) -> RecordedCall:
    place = (entry.operator, entry.top, entry.opens, entry.phase, module, segment)
    memory = (entry.peak - base, entry.after - base, entry.allocated)
    return RecordedCall(*place, *memory, weights_only, entry.repeated)


def _weight_side(
    forward: list[OperatorLogEntry], weights: Set[StorageRecord]
) -> tuple[set[StorageRecord], set[int]]:
    """The storages computed from weights alone, such as casts, and the entries that
    compute them."""
    storages, calls = set(weights), set()
    for index, entry in enumerate(forward):
        if entry.reads and all(storage in storages for storage in entry.reads):
            calls.add(index)
            storages.update(entry.writes)
        else:
            storages.difference_update(
                storage for storage in entry.writes if storage not in weights
            )
    return storages, calls

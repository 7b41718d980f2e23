"""Finds where a micro-batch's calls lie in the model: modules, FSDP's units, a pipeline's cuts."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field

from steplab.predict.recorded_step import RecordedCall, RecordedMicroBatch, Segment, UnitSpan
from steplab.predict.recording.memory import StorageRecord
from steplab.predict.recording.tape import ACCUMULATE, TapeEntry


@dataclass(slots=True)
class ModuleCall:
    """One call of a module, which made the entries from `start` to before `stop`."""

    module: int
    start: int
    stop: int = 0


@dataclass
class RecordedPass:
    """A micro-batch as it was taken down."""

    entries: list[TapeEntry]
    visits: list[ModuleCall] = field(default_factory=list)
    """In the order of their starts, the outer ones first."""
    ready: dict[int, int] = field(default_factory=dict)
    """For each parameter, the entry that completed its gradient."""
    kept: set[StorageRecord] = field(default_factory=set)
    """What the forward pass made and left alive."""


class CallStructure:
    def __init__(
        self,
        taken: RecordedPass,
        names: Sequence[str],
        cuttable: Set[int],
        weights: Set[StorageRecord],
    ) -> None:
        """`cuttable` are the modules before which a pipeline may be cut."""
        self._taken, self._entries = taken, taken.entries
        self._forward = [entry for entry in taken.entries if entry.phase == "forward"]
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
        for visit in self._taken.visits:
            runs[visit.module] += 1
            if visit.start >= visit.stop or not visit.start:
                continue
            if visit.module in cuttable or visit.start in starts:
                run = runs[visit.module]
                label = names[visit.module] + (f"@{run}" if run > 1 else "")
                starts.setdefault(visit.start, []).append(label)
        return starts

    def micro_batch(self, base: int, units: Mapping[int, int]) -> RecordedMicroBatch:
        """`base` is the bytes that the calls leave out, and `units` has each block's unit."""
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
            for block in entry.reads if pending and entry.top != "aten::detach" else ():
                if block in pending:
                    awaited[pending.pop(block)] = index
            if entry.overlaps:
                pending[entry.reads[0]] = index
        return awaited

    def _spans(self, units: Mapping[int, int]) -> list[UnitSpan]:
        count = len(self._forward)
        visits = [v for v in self._taken.visits if v.module in units and v.start < v.stop]
        spans = [UnitSpan(0, 0, count, False)]
        spans += [UnitSpan(units[visit.module], visit.start, visit.stop, False) for visit in visits]
        if count == len(self._entries):
            return spans
        starts = [visit.start for visit in visits]
        reach: dict[int, list[int]] = {}
        for index, origin in enumerate(self._origins[count:], count):
            if (at := bisect_right(starts, origin) - 1) >= 0 and origin < visits[at].stop:
                reach.setdefault(at, [index, index])[1] = index + 1
        spans.append(UnitSpan(0, count, len(self._entries), True))
        return spans + [
            UnitSpan(units[visits[at].module], a, b, True) for at, (a, b) in reach.items()
        ]

    def _weights_only(self) -> set[int]:
        """Backward entries whose results go only towards parameters."""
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
            elif (needs := [user for block in entry.writes for user in users[block]]) and all(
                user in towards or (user in late and self._entries[user].node == entry.node)
                for user in needs
            ):
                late.add(index)
            for block in entry.reads:
                users[block].append(index)
        return late

    def segments_using(self) -> dict[StorageRecord, tuple[int, ...]]:
        found: dict[StorageRecord, dict[int, None]] = defaultdict(dict)
        for entry, segment in zip(self._forward, self._segments, strict=False):
            for block in entry.reads:
                found[block][segment] = None
        return {block: tuple(segments) for block, segments in found.items()}

    def used_outside(self, homes: Mapping[StorageRecord, int]) -> set[StorageRecord]:
        """The weights that the forward pass uses outside a call of their own module."""
        inside: dict[int, set[int]] = defaultdict(set)
        modules = set(homes.values())
        for visit in self._taken.visits:
            if visit.module in modules:
                inside[visit.module].update(range(visit.start, visit.stop))
        return {
            block
            for index, entry in enumerate(self._forward)
            for block in entry.reads
            if block in homes and index not in inside[homes[block]]
        }

    def segments(self, given: Set[StorageRecord]) -> list[Segment]:
        """`given` was there before the pass: weights, buffers and the batch."""
        count = len(self._starts)
        sent, tensors, kept = [0] * count, [0] * count, [0] * count
        born: dict[StorageRecord, int] = {}
        for entry, segment in zip(self._forward, self._segments, strict=False):
            for block in entry.writes:
                if block not in given:
                    born.setdefault(block, segment)
        used = self.segments_using()
        for block, first in born.items():
            kept[first] += block.bytes * (block in self._taken.kept)
            if block not in self._from_weights and not block.host:
                for segment in range(first, max(used.get(block, (first,)))):
                    sent[segment] += block.bytes
                    tensors[segment] += 1
        working = self._working_bytes()
        return [
            Segment(names[0], sent[i], tensors[i], kept[i], working[i], tuple(names[1:]))
            for i, names in enumerate(self._starts.values())
        ]

    def _working_bytes(self) -> list[int]:
        """How far each segment's passes rise above the memory at their two ends."""
        runs: dict[tuple[int, str], list[TapeEntry]] = defaultdict(list)
        for entry, segment in zip(self._entries, self._segments, strict=True):
            runs[segment, entry.phase].append(entry)
        working = [0] * len(self._starts)
        for (segment, _), entries in runs.items():
            ends = max(entries[0].peak - entries[0].allocated, entries[-1].after)
            working[segment] = max(working[segment], max(e.peak for e in entries) - ends)
        return working


def call_of(
    entry: TapeEntry, base: int, module: int = 0, segment: int = -1, weights_only: bool = False
) -> RecordedCall:
    place = (entry.operator, entry.top, entry.opens, entry.phase, module, segment)
    memory = (entry.peak - base, entry.after - base, entry.allocated)
    return RecordedCall(*place, *memory, weights_only, entry.repeated)


def _weight_side(
    forward: list[TapeEntry], weights: Set[StorageRecord]
) -> tuple[set[StorageRecord], set[int]]:
    """What is computed from weights alone, such as their casts, and the entries that do so."""
    blocks, calls = set(weights), set()
    for index, entry in enumerate(forward):
        if entry.reads and all(block in blocks for block in entry.reads):
            calls.add(index)
            blocks.update(entry.writes)
        else:
            blocks.difference_update(block for block in entry.writes if block not in weights)
    return blocks, calls

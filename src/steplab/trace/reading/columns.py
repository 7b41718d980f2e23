"""Gathers decoded events, chunk by chunk, into columns in the order of the file."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from steplab.trace.events import ABSENT, DEVICE_WORK, CollectiveInfo, EventKind, SyncTarget
from steplab.trace.reading import details
from steplab.trace.reading.numbers import durations, integer, integers, starts
from steplab.trace.reading.records import (
    NO_ARGS,
    BeginEvent,
    CompleteEvent,
    EndEvent,
    EventArgs,
    Label,
    MetadataEvent,
    TimedEvent,
    TraceEvent,
)

COMPLETE, BEGIN, END = range(3)
_PHASES = {CompleteEvent: COMPLETE, BeginEvent: BEGIN, EndEvent: END}
_KINDS = {
    "cpu_op": EventKind.OPERATOR,
    "operator": EventKind.OPERATOR,
    "user_annotation": EventKind.ANNOTATION,
    "gpu_user_annotation": EventKind.GPU_ANNOTATION,
    "python_function": EventKind.PYTHON,
    "cuda_runtime": EventKind.LAUNCH,
    "cuda_driver": EventKind.LAUNCH,
    "hip": EventKind.LAUNCH,
    "hip_runtime": EventKind.LAUNCH,
    "runtime": EventKind.LAUNCH,
    "kernel": EventKind.KERNEL,
    "gpu_memcpy": EventKind.MEMCPY,
    "memcpy": EventKind.MEMCPY,
    "gpu_memset": EventKind.MEMSET,
    "memset": EventKind.MEMSET,
    "cuda_sync": EventKind.SYNC,
}
_ON_DEVICE = np.array(
    [kind in (*DEVICE_WORK, EventKind.SYNC, EventKind.GPU_ANNOTATION) for kind in EventKind]
)
_STREAM_IN_TID = re.compile(r"(?:stream )?(\d+)")
_TYPES = {
    "start": np.int64,
    "duration": np.int64,
    "phase": np.uint8,
    "kind": np.uint8,
    "name": np.int32,
    "thread": np.int32,
    "correlation": np.int64,
    "external_id": np.int64,
    "sequence": np.int64,
    "forward_thread": np.int32,
    "device": np.int32,
    "stream": np.int64,
    "nbytes": np.int64,
    "flops": np.int64,
    "inputs": np.int32,
}

Arrays = dict[str, NDArray[Any]]


class _NumberingCache(dict[Any, int]):
    """Calls `number` once per distinct key, so that a column is filled without Python code."""

    def __init__(self, number: Callable[[Any], int]) -> None:
        self._number = number

    def __missing__(self, key: Any) -> int:
        self[key] = number = self._number(key)
        return number

    def column(self, keys: Iterable[Any]) -> NDArray[np.int32]:
        return np.fromiter(map(self.__getitem__, keys), np.int32)


class Columns:
    def __init__(self) -> None:
        self.rows = 0
        self.names: dict[str, int] = {}
        self.threads: dict[tuple[str, str], int] = {}
        self.inputs: dict[bytes, int] = {}
        self.kinds = _NumberingCache(
            lambda category: _KINDS.get(_text(category).lower(), EventKind.OTHER)
        )
        self.thread_names: dict[tuple[str, str], str] = {}
        self.process_names: dict[str, set[str]] = {}  # by pid, with its labels
        self.collectives: dict[int, CollectiveInfo] = {}
        self.waits: dict[int, SyncTarget] = {}
        self.has_call_stacks = False
        # These must not refer to self: in a cycle, the tables would outlive their file.
        names, threads = self.names, self.threads
        self._name_ids = _NumberingCache(lambda name: names.setdefault(_text(name), len(names)))
        self._thread_ids = _NumberingCache(
            lambda ids: threads.setdefault((_text(ids[0]), _text(ids[1])), len(threads))
        )
        self._collective_reader = details.CollectiveReader()
        # A buffer grows in place, where a list of small arrays would have to be held twice.
        self._buffers = {column: bytearray() for column in _TYPES}

    def add(self, chunk: list[Any]) -> None:
        phases = set(map(type, chunk))
        if MetadataEvent in phases:
            self._note_names(chunk)
        events = [each for each in chunk if type(each) in _PHASES and each.cat != "Trace"]
        if not events:
            return
        args = [event.args or NO_ARGS for event in events]
        new = self._common(events, args)
        if BeginEvent in phases or EndEvent in phases:
            new["phase"] = np.array([_PHASES[type(event)] for event in events])
        else:
            new["phase"] = np.full(len(events), COMPLETE)
        self._add_host_fields(new, args)
        self._add_device_fields(new, events, args)
        for column, dtype in _TYPES.items():
            self._buffers[column] += new[column].astype(dtype, copy=False).data
        self.rows += len(events)

    def arrays(self) -> Arrays:
        """Returns the columns. No events can be added afterwards."""
        return {name: np.frombuffer(self._buffers.pop(name), _TYPES[name]) for name in _TYPES}

    def _common(self, events: list[TimedEvent], args: list[EventArgs]) -> Arrays:
        external = integers([each.external_id or each.old_external_id for each in args])
        external[external == 0] = ABSENT
        for row in [row for row, each in enumerate(args) if each.collective is not None]:
            self.collectives[self.rows + row] = self._collective_reader.record(args[row])
        return {
            "start": starts([event.ts for event in events]),
            "duration": durations([event.dur for event in events]),
            "kind": self.kinds.column([event.cat for event in events]),
            "name": self._name_ids.column([event.name for event in events]),
            "thread": self._thread_ids.column([(event.pid, event.tid) for event in events]),
            "correlation": integers([each.correlation for each in args]),
            "external_id": external,
        }

    def _add_host_fields(self, new: Arrays, args: list[EventArgs]) -> None:
        rows = np.flatnonzero(new["kind"] <= EventKind.ANNOTATION).tolist()
        host = [args[row] for row in rows]
        size = len(args)
        new["sequence"] = _scatter(size, rows, [each.sequence for each in host])
        new["forward_thread"] = _scatter(size, rows, [each.forward_thread for each in host])
        new["flops"] = _scatter(size, rows, [each.flops for each in host])
        shaped = [row for row, each in zip(rows, host, strict=True) if each.dims or each.old_dims]
        known = self.inputs
        ids = [known.setdefault(details.packed_inputs(args[row]), len(known)) for row in shaped]
        new["inputs"] = _scatter(size, shaped, ids)
        if host and not self.has_call_stacks:  # if recorded, most operators have one
            self.has_call_stacks = any(len(each.stack) > len('""') for each in host[:16])

    def _add_device_fields(
        self, new: Arrays, events: list[TimedEvent], args: list[EventArgs]
    ) -> None:
        rows = np.flatnonzero(_ON_DEVICE[new["kind"]]).tolist()
        devices = [args[row].device for row in rows]
        streams = [args[row].stream for row in rows]
        if None in devices or None in streams:
            for index, row in enumerate(rows):
                if devices[index] is None:
                    devices[index] = events[row].pid
                if streams[index] is None:
                    streams[index] = _stream_of(events[row].tid)
        size = len(events)
        new["device"] = _scatter(size, rows, devices)
        new["stream"] = _scatter(size, rows, streams)
        new["stream"][new["stream"] == details.NO_STREAM] = ABSENT
        new["nbytes"] = _scatter(size, rows, [args[row].nbytes for row in rows])
        for row in np.flatnonzero(new["kind"] == EventKind.SYNC).tolist():
            self.waits[self.rows + row] = details.sync_target(_text(events[row].name), args[row])

    def _note_names(self, chunk: list[TraceEvent]) -> None:
        for event in chunk:
            if not (isinstance(event, MetadataEvent) and event.args):
                continue
            pid, name = _text(event.pid), _text(event.args.name or event.args.labels).strip()
            if event.name == "thread_name":
                self.thread_names[pid, _text(event.tid)] = name
            elif event.name in ("process_name", "process_labels"):
                self.process_names.setdefault(pid, set()).add(name)


def _text(label: Label) -> str:
    if isinstance(label, float) and label.is_integer():
        label = int(label)
    return "" if label is None else str(label)


def _stream_of(tid: Label) -> int:
    match = _STREAM_IN_TID.fullmatch(_text(tid))
    return integer(match[1]) if match else ABSENT


def _scatter(size: int, rows: list[int], values: list[Any]) -> NDArray[np.int64]:
    column = np.full(size, ABSENT, np.int64)
    if values.count(ABSENT) < len(values):
        column[rows] = integers(values)
    return column

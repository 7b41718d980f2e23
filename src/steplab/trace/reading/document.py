"""Cuts a trace's JSON into chunks of whole events, and decodes each as fast as its state allows.

A chunk starts at an event, so if it decodes as a list, it also ended at one: cuts need only be
guessed, and nothing but msgspec looks at every byte. A chunk that fails is taken event by event.
"""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from steplab.spec.errors import InputError
from steplab.trace.reading.damage import Damage, NotATrace
from steplab.trace.reading.records import DECODING_ERRORS, Event, decode_event, decode_events
from steplab.trace.reading.repair import NEXT_OBJECT, BeyondRepair, Mender

MAX_PIECE_BYTES = 32 * 10**6  # of one event, or of the metadata before or after the events

_PHASE = b'"ph"'  # every event has this key, and the metadata has not
_PHASE_KEY = re.compile(_PHASE + rb"\s*+:")
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*+:\s*+\[')
_BETWEEN = re.compile(rb'\}[\s,]*+(?=\{\s*+"\w++"\s*+:)')
_LIST_END = re.compile(rb'(?=\]\s*+(?:,\s*+"\w++"\s*+:|\}?\s*+\Z))')
_NOT_GAP = re.compile(rb"[^\s,]|\Z")
_VITAL_KEY = re.compile(
    rb'"(distributedInfo|deviceProperties|baseTimeNanoseconds)"\s*+:\s*+(\d{1,19}(?=\s*+[,}]))?'
)
_SHORT_BYTES = 2**16  # objects without a phase are passed over only in a short stretch
_MAX_RESUMES = 8
_PADDING = b" \t\r\n\0\x1a"


class Document:
    """Iterate over `chunks()`; `metadata` and `damage` are complete after that."""

    def __init__(self, path: Path, blocks: Iterator[bytes], damage: Damage) -> None:
        self.path, self.blocks, self.damage = path, blocks, damage
        self.metadata: dict[str, Any] = {}
        self.bare = False  # only a list of events, with no object around it

    def chunks(self) -> Iterator[list[Event]]:
        pending = self._open_list()
        searched = 0
        while True:
            if cut := _last_cut(pending, searched):
                events, used = self._decode(pending, cut)
                del pending[:used]
                yield events
            if len(pending) > MAX_PIECE_BYTES:
                raise InputError(
                    f"{self.path} has an event or metadata over the limit of "
                    f"{MAX_PIECE_BYTES // 10**6} MB"
                )
            if (block := next(self.blocks, None)) is None:
                break
            searched = max(len(pending) - len(_PHASE), 0)
            pending += block
        yield self._close_list(bytes(pending).rstrip(_PADDING))

    def _open_list(self) -> bytearray:
        """Reads up to the bracket that opens the events, and returns what came after it."""
        head = bytearray()
        for block in self.blocks:
            searched = max(len(head) - 256, 0)
            head += block if head else block.lstrip()
            if head.startswith(b"["):
                if _PHASE in head:
                    self.bare = True
                    return head[1:]
            elif head and not head.startswith(b"{"):
                raise self._no_trace("it is neither JSON nor gzipped JSON")
            elif key := _EVENTS_KEY.search(head, searched):
                self._read_metadata(bytes(head[: key.start()]) + b'"traceEvents":0}')
                return head[key.end() :]
            if len(head) > (MAX_PIECE_BYTES if head.startswith(b"{") else 2**20):
                break
        if self.damage.packing:
            raise InputError(f"{self.path} is {self.damage.packing} before its first event")
        if head.startswith(b"{") and b'"nodes"' in head[:1000]:
            raise self._no_trace("it looks like an execution trace; give the Kineto file instead")
        raise self._no_trace("it has no list of traceEvents" if head else "it is empty")

    def _no_trace(self, why: str) -> NotATrace:
        return NotATrace(f"{self.path} is not a profiler trace: {why}")

    def _decode(self, pending: bytearray, cut: tuple[int, int]) -> tuple[list[Event], int]:
        """The events before the cut, and how many bytes they took."""
        end, following = cut
        chunk = b"".join((b"[", memoryview(pending)[:end], b"]"))
        try:
            return decode_events(chunk), following
        except DECODING_ERRORS:
            events, used = self._one_by_one(chunk[1:-1])
            return events, following if used == end else used

    def _one_by_one(self, text: bytes) -> tuple[list[Event], int]:
        """Leaves a faulty last event unused, since the rest of it may follow.

        A list of objects among an event's arguments also looks like a place to cut. So pieces
        are joined until they decode, or until the next one brings a second phase.
        """
        events: list[Event] = []
        start, faulty_end = 0, 0
        for begin, end, following in _pieces(text):
            if not _PHASE_KEY.search(text, begin, end):
                faulty_end = faulty_end and end
                continue
            if faulty_end:
                events += self._rescued(text[start:faulty_end])
                start, faulty_end = begin, 0
            try:
                events.append(decode_event(text[start:end]))
                start = following
            except DECODING_ERRORS:
                faulty_end = end
        return events, start

    def _rescued(self, text: bytes) -> list[Event]:
        events, at = self._mend_events(text, 0)
        if _EVENTS_KEY.search(text, at):
            raise InputError(f"{self.path} holds several traces end to end; give each its own file")
        if at < len(text):
            self.damage.unreadable += 1
            events += self._resumed(text, at)[0]
        return events

    def _resumed(self, text: bytes, at: int) -> tuple[list[Event], int]:
        """An event that lost its end or its phase is joined to the next, which may be sound."""
        for start in islice(NEXT_OBJECT.finditer(text, at), _MAX_RESUMES):
            events, end = self._mend_events(text, start.end())
            if any(event.ph for event in events):
                return events, end
        return [], at

    def _mend_events(self, text: bytes, at: int) -> tuple[list[Event], int]:
        """The events from `at` on, and where the first thing that is none begins."""
        events, at = [], _skip_gap(text, at)
        last_phase = text.rfind(_PHASE)
        while text.startswith(b"{", at) and (at < last_phase or len(text) - at < _SHORT_BYTES):
            mender = Mender(text, at)
            try:
                events.append(decode_event(mender.mended()))
                self.damage.mended += bool(mender.faults)
                self.damage.faults |= mender.faults
            except BeyondRepair:
                break
            except DECODING_ERRORS:
                self.damage.unreadable += 1
            at = _skip_gap(text, mender.at)
        return events, at

    def _close_list(self, text: bytes) -> list[Event]:
        """The last few events, then the metadata that follows them."""
        events, at = self._one_by_one(text)
        last, at = self._mend_events(text, at)
        if not _closes_list(text, at):
            resumed, at = self._resumed(text, at)
            last += resumed
            self.damage.unreadable += bool(resumed)
        if not _closes_list(text, at):
            end = None if _is_cut_short(text[at:]) else _LIST_END.search(text, at)
            if end is None:
                self.damage.cut_off = True
                return events + last
            self.damage.unreadable += 1
            at = end.end()
        if not self.bare:
            self._read_metadata(b'{"traceEvents":0' + text[at + 1 :])
        return events + last

    def _read_metadata(self, text: bytes) -> None:
        try:
            self.metadata |= msgspec.json.decode(text)
            return
        except DECODING_ERRORS:
            mender = Mender(text)
        try:
            self.metadata |= msgspec.json.decode(mender.mended())
            self.damage.header_mended = True
            self.damage.faults |= mender.faults
        except (BeyondRepair, *DECODING_ERRORS):
            self.metadata |= _vital_metadata(text)
            self.damage.header_lost = True


def _last_cut(pending: bytearray, searched: int) -> tuple[int, int] | None:
    """Where the last event but one ends, and where the last begins."""
    phase = pending.rfind(_PHASE, searched)
    reach = 256
    while phase >= 0:
        found = list(_BETWEEN.finditer(pending, max(phase - reach, 0), phase + 64))
        if before := [match for match in found if match.end() < phase]:
            return before[-1].start() + 1, before[-1].end()
        if reach > phase:
            break
        reach *= 16
    return None


def _pieces(text: bytes) -> Iterator[tuple[int, int, int]]:
    """Each likely event's start and end, and the start of the next."""
    begin = 0
    for gap in _BETWEEN.finditer(text):
        yield begin, gap.start() + 1, gap.end()
        begin = gap.end()
    yield begin, len(text), len(text)


def _closes_list(text: bytes, at: int) -> bool:
    return text.startswith(b"]", at) and not _PHASE_KEY.search(text, at)


def _is_cut_short(text: bytes) -> bool:
    """Whether this is the start of valid JSON."""
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except DECODING_ERRORS as error:
        return "truncated" in str(error)
    return False


def _skip_gap(text: bytes, at: int) -> int:
    found = _NOT_GAP.search(text, at)
    return found.start() if found else len(text)


def _vital_metadata(text: bytes) -> dict[str, Any]:
    """The keys that the analyses need, from metadata that is beyond repair as a whole."""
    found = {}
    for name, key in {match[1]: match for match in _VITAL_KEY.finditer(text)}.items():
        try:
            found[name.decode()] = msgspec.json.decode(key[2] or Mender(text, key.end()).mended())
        except (BeyondRepair, *DECODING_ERRORS):
            continue
    return found

"""Recovers as many events as possible, one at a time, from a chunk that is not valid JSON."""

import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec

from steplab.core.errors import InputError
from steplab.trace.reading.damage import Damage
from steplab.trace.reading.landmarks import BETWEEN, EVENTS_KEY, PHASE
from steplab.trace.reading.records import DECODING_ERRORS, TraceEvent, decode_event
from steplab.trace.reading.repair import NEXT_OBJECT, BeyondRepair, JsonRepairer

_PHASE_KEY = re.compile(PHASE + rb"\s*+:")
_LIST_END = re.compile(rb'(?=\]\s*+(?:,\s*+"\w++"\s*+:|\}?\s*+\Z))')
_NOT_GAP = re.compile(rb"[^\s,]|\Z")
_REQUIRED_KEY = re.compile(
    rb'"(distributedInfo|deviceProperties|baseTimeNanoseconds)"\s*+:\s*+(\d{1,19}(?=\s*+[,}]))?'
)
_SHORT_BYTES = 2**16  # objects without a phase are skipped only in text shorter than this
_MAX_RESUMES = 8


class EventRecovery:
    def __init__(self, path: Path, damage: Damage) -> None:
        self.path, self.damage = path, damage

    def one_by_one(self, text: bytes) -> tuple[list[TraceEvent], int]:
        """The events, and how many bytes they used. An invalid last event is left for the next
        call, because the rest of it may be in the next block.

        A list of objects among an event's arguments also looks like a place to cut. So pieces
        are joined until they decode, or until the next piece has a second "ph" key.
        """
        events: list[TraceEvent] = []
        start, faulty_end = 0, 0
        for begin, end, following in _pieces(text):
            if not _PHASE_KEY.search(text, begin, end):
                faulty_end = faulty_end and end
                continue
            if faulty_end:
                events += self._recovered(text[start:faulty_end])
                start, faulty_end = begin, 0
            try:
                events.append(decode_event(text[start:end]))
                start = following
            except DECODING_ERRORS:
                faulty_end = end
        return events, start

    def _recovered(self, text: bytes) -> list[TraceEvent]:
        events, at = self._repair_events(text, 0)
        if EVENTS_KEY.search(text, at):
            raise InputError(f"{self.path} holds several traces end to end; give each its own file")
        if at < len(text):
            self.damage.unreadable += 1
            self.damage.unreadable_bytes += len(text) - at
            events += self._resumed(text, at)[0]
        return events

    def _resumed(self, text: bytes, at: int) -> tuple[list[TraceEvent], int]:
        """Looks for valid events after `at`. A damaged event may have run into the next one."""
        for start in islice(NEXT_OBJECT.finditer(text, at), _MAX_RESUMES):
            lost = self.damage.unreadable
            events, end = self._repair_events(text, start.end())
            if events:
                return events, end
            self.damage.unreadable = lost  # those were objects among an event's arguments
        return [], at

    def _repair_events(self, text: bytes, at: int) -> tuple[list[TraceEvent], int]:
        """The events from `at` on, and the offset of the first text that is not an event."""
        events, at = [], _skip_gap(text, at)
        last_phase = text.rfind(PHASE)
        while text.startswith(b"{", at) and (at < last_phase or len(text) - at < _SHORT_BYTES):
            repairer = JsonRepairer(text, at)
            try:
                repaired = repairer.repaired()
            except BeyondRepair:
                break
            try:
                events.append(decode_event(repaired))
                self.damage.repaired += bool(repairer.faults)
                self.damage.faults |= repairer.faults
            except DECODING_ERRORS:
                self.damage.unreadable += repaired != b"{}"  # some writers end the list with one
            at = _skip_gap(text, repairer.at)
        return events, at

    def last_events(self, text: bytes) -> tuple[list[TraceEvent], bytes]:
        """The last few events, and what follows the bracket that closes their list."""
        events, at = self.one_by_one(text)
        last, at = self._repair_events(text, at)
        if not _closes_list(text, at):
            resumed, at = self._resumed(text, at)
            last += resumed
            self.damage.unreadable += bool(resumed)
        if not _closes_list(text, at):
            end = None if _is_cut_short(text[at:]) else _LIST_END.search(text, at)
            if end is None:
                self.damage.cut_off = True
                return events + last, b""
            self.damage.unreadable += 1
            at = end.end()
        return events + last, text[at + 1 :]

    def metadata(self, text: bytes) -> dict[str, Any]:
        repairer = JsonRepairer(text)
        try:
            metadata = msgspec.json.decode(repairer.repaired())
        except (BeyondRepair, *DECODING_ERRORS):
            self.damage.header_lost = True
            return _required_metadata(text)
        self.damage.header_repaired = True
        self.damage.faults |= repairer.faults
        return metadata


def _pieces(text: bytes) -> Iterator[tuple[int, int, int]]:
    """Each likely event's start and end, and the start of the next."""
    begin = 0
    for gap in BETWEEN.finditer(text):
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


def _required_metadata(text: bytes) -> dict[str, Any]:
    """The keys that the analyses need, from metadata that is beyond repair as a whole."""
    found = {}
    for name, key in {match[1]: match for match in _REQUIRED_KEY.finditer(text)}.items():
        try:
            found[name.decode()] = msgspec.json.decode(
                key[2] or JsonRepairer(text, key.end()).repaired()
            )
        except (BeyondRepair, *DECODING_ERRORS):
            continue
    return found

"""Compares ranks: who waits for whom, the straggler and the critical path."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from steplab.trace.analysis.calls import CommunicationCall
from steplab.trace.analysis.matching import Match, has_partner, match_calls
from steplab.trace.analysis.spans import Ints, Mask
from steplab.trace.analysis.straggler import SAMPLES_WITHOUT_STEPS, WaitsCaused, find_straggler
from steplab.trace.analysis.summary import TraceSummary
from steplab.trace.result import (
    CriticalPath,
    CriticalPathSegment,
    MatchedCollective,
    RankComparison,
    RankWait,
)

_COLLECTIVES_KEPT = 200
_SEGMENTS_KEPT = 100


@dataclass
class _Waits:
    """A rank's matched calls as columns, in order of start and on its own clock."""

    calls: list[CommunicationCall]
    last: list[CommunicationCall]  # of the last rank to arrive
    start: Ints
    ready: Ints  # when the call stopped waiting
    end: Ints


def compare_ranks(summaries: dict[int, TraceSummary]) -> tuple[RankComparison, dict[int, int]]:
    """Also returns what to add to each rank's times to put them on one clock."""
    all_matches, shifts = match_calls(summaries)

    def selected(call: CommunicationCall) -> bool:
        numbers = summaries[call.rank].rank.selected_steps
        return not numbers or numbers[0] <= call.step <= numbers[-1]

    given, done = set(summaries), {call for match in all_matches for call in match}
    unmatched = [c for s in summaries.values() for c in s.calls if c not in done and selected(c)]
    matches = [match for match in all_matches if any(map(selected, match))]
    matches.sort(key=lambda match: min(call.start + shifts[call.rank] for call in match))
    waits = _waits(matches, shifts)
    exposed, caused = _waiting_caused(summaries, waits)
    earliest = min(summary.origin for summary in summaries.values())
    totals = [
        RankWait(
            rank=rank,
            clock_offset_us=(summaries[rank].origin - earliest - shifts[rank]) / 1000,
            wait_us=int((own.ready - own.start).sum()) / 1000,
            exposed_wait_us=exposed[rank],
            transfer_us=int((own.end - own.ready).sum()) / 1000,
            caused_us=sum(caused[rank].values()),
            times_last=sum(last.rank == rank for last in own.last),
        )
        for rank, own in waits.items()
    ]
    began = {rank: (summaries[rank].window[0] + shifts[rank]) / 1000 for rank in waits}
    across = RankComparison(
        world_size=max((s.world_size for s in summaries.values() if s.world_size), default=None),
        matched=len(matches),
        unmatched=sum(has_partner(call, given) for call in unmatched),
        collectives=_collectives(matches, shifts),
        waits=totals,
        straggler=find_straggler({rank: summaries[rank].rank for rank in waits}, caused, began),
        critical_path=_critical_path(summaries, waits, shifts) if matches else None,
    )
    return across, shifts


def _arrival(match: Match, shifts: dict[int, int]) -> tuple[CommunicationCall, list[int]]:
    """The last call to begin, and how long each call waited for it."""
    last = max(match, key=lambda call: call.start + shifts[call.rank])
    time = last.start + shifts[last.rank]
    # A call that ended before then, like a buffered send, was not waiting for it.
    waits = [
        time - shifts[c.rank] - c.start
        if c.end + shifts[c.rank] >= time or c.synchronises_all
        else 0
        for c in match
    ]
    return last, [min(wait, c.end - c.start) for wait, c in zip(waits, match, strict=True)]


def _waits(matches: list[Match], shifts: dict[int, int]) -> dict[int, _Waits]:
    rows = defaultdict(list)
    for match in matches:
        last, waited = _arrival(match, shifts)
        for call, wait in zip(match, waited, strict=True):
            rows[call.rank].append((call, last, (call.start, call.start + wait, call.end)))
    waits = {}
    for rank in sorted(rows):
        calls, lasts, times = zip(*sorted(rows[rank], key=lambda row: row[2]), strict=True)
        waits[rank] = _Waits(list(calls), list(lasts), *np.array(times, np.int64).T)
    return waits


def _collectives(matches: list[Match], shifts: dict[int, int]) -> list[MatchedCollective]:
    arrivals = [_arrival(match, shifts) for match in matches]
    longest = sorted(range(len(matches)), key=lambda i: -max(arrivals[i][1]))[:_COLLECTIVES_KEPT]
    rows = []
    for i in sorted(longest):
        last, waited = arrivals[i]
        pairs = sorted(zip(matches[i], waited, strict=True), key=lambda pair: pair[0].rank)
        rows.append(
            MatchedCollective(
                name="send/recv" if last.is_transfer else last.name,
                step=last.step if last.step >= 0 else None,
                bytes=max((c.bytes for c, _ in pairs if c.bytes is not None), default=None),
                ranks=[call.rank for call, _ in pairs],
                last_rank=last.rank,
                transfer_us=min(call.end - call.start - wait for call, wait in pairs) / 1000,
                waits_us=[wait / 1000 for _, wait in pairs],
                durations_us=[(call.end - call.start) / 1000 for call, _ in pairs],
            )
        )
    return rows


def _waiting_caused(
    summaries: dict[int, TraceSummary], waits: dict[int, _Waits]
) -> tuple[dict[int, float], WaitsCaused]:
    """Each rank's exposed wait, and per step the mean wait that it caused the other ranks."""
    exposed = {}
    caused: WaitsCaused = {rank: defaultdict(float) for rank in waits}
    for rank, own in waits.items():
        # Two calls may wait at once, and that time counts once.
        reached = np.append(0, np.maximum.accumulate(own.ready)[:-1])
        start = np.minimum(np.maximum(own.start, reached), own.ready)
        hidden = summaries[rank].curves["compute"].within(start, own.ready)
        times = (np.maximum(own.ready - start - hidden, 0) / 1000).tolist()
        exposed[rank] = sum(times)
        for last, time in zip(own.last, times, strict=True):
            caused[last.rank][_sample_number(last, summaries[last.rank])] += time / (len(waits) - 1)
    return exposed, caused


def _sample_number(call: CommunicationCall, summary: TraceSummary) -> int:
    if summary.rank.selected_steps:
        return call.step
    begin, end = summary.window
    return SAMPLES_WITHOUT_STEPS * (call.start - begin) // (end - begin + 1)


def _critical_path(
    summaries: dict[int, TraceSummary], waits: dict[int, _Waits], shifts: dict[int, int]
) -> CriticalPath:
    """Walks back from the end. At each wait that blocked a rank, it moves to the late rank."""
    blocking = {}
    for rank, own in waits.items():
        held = np.flatnonzero(_blocking_calls(summaries[rank], own))
        blocking[rank] = held[np.argsort(own.end[held], kind="stable")], np.sort(own.end[held])
    rank = max(waits, key=lambda rank: summaries[rank].window[1] + shifts[rank])
    time, until = summaries[rank].window[1], "end"
    segments = []
    while True:
        own, (held, ends) = waits[rank], blocking[rank]
        at = int(np.searchsorted(ends, time, "right")) - 1
        while at >= 0 and own.ready[held[at]] >= time:
            at -= 1
        begin = min(summaries[rank].window[0], time)
        if at < 0 or own.ready[held[at]] <= begin:
            segments.append((rank, begin, time, until))
            return _path(segments[::-1], summaries, shifts)
        ready, last = int(own.ready[held[at]]), own.last[held[at]]
        segments.append((rank, ready, time, until))
        rank, time, until = last.rank, ready + shifts[rank] - shifts[last.rank], last.name


def _blocking_calls(summary: TraceSummary, own: _Waits) -> Mask:
    """The calls that waited for another rank, and whose end did not overlap compute."""
    tail = (own.end - own.ready) // 10 + 1
    computing = summary.curves["compute"].within(own.end - tail, own.end) > tail / 2
    return np.asarray((own.ready > own.start) & ~computing)


def _path(
    segments: list[tuple[int, int, int, str]],
    summaries: dict[int, TraceSummary],
    shifts: dict[int, int],
) -> CriticalPath:
    by_rank, by_kind = {}, defaultdict[str, float](float)
    for rank in sorted({segment[0] for segment in segments}):
        starts, ends = np.array([s[1:3] for s in segments if s[0] == rank], np.int64).T
        by_rank[rank] = int((ends - starts).sum()) / 1000
        for state, curve in summaries[rank].curves.items():
            by_kind[state] += float(curve.within(starts, ends).sum()) / 1000
    zero = min(shifts.values())
    legs = [
        CriticalPathSegment(
            rank=r, start_us=(a + shifts[r] - zero) / 1000, duration_us=(b - a) / 1000, until=until
        )
        for r, a, b, until in segments
    ]
    legs = sorted(legs, key=lambda leg: -leg.duration_us)[:_SEGMENTS_KEPT]
    return CriticalPath(
        total_us=sum(by_rank.values()),
        by_rank_us=by_rank,
        by_kind_us=dict(by_kind),
        legs=sorted(legs, key=lambda leg: leg.start_us),
    )

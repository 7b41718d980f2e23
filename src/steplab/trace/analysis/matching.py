"""Matches each collective or send/recv across ranks, and estimates the ranks' clock offsets."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from statistics import median_low

from steplab.trace.analysis.calls import CommunicationCall
from steplab.trace.analysis.summary import TraceSummary

Match = list[CommunicationCall]
_SLACK_NS = 50_000
"""How far aligned clocks may still disagree."""
_TOGETHER_NS = 1_000_000
"""How far apart in time the ranks may finish one collective."""


def match_calls(summaries: dict[int, TraceSummary]) -> tuple[list[Match], dict[int, int]]:
    """The matched calls, and what to add to each rank's times to put them on one clock."""
    matches = list(_by_order(summaries))
    shifts = _align(summaries, matches)
    matches = [match for match in matches if _possible(match, shifts)]
    done = {call for match in matches for call in match}
    left = [call for summary in summaries.values() for call in summary.calls if call not in done]
    collectives = [call for call in left if not call.is_transfer and call.batch is None]
    matches += _by_time(collectives, shifts, set(summaries))
    matches += _transfers_by_time([call for call in left if call.is_transfer], shifts)
    matches += _batches_by_time([call for call in left if call.batch is not None], shifts)
    return matches, shifts


def has_partner(call: CommunicationCall, given: set[int]) -> bool:
    """Whether a rank that it may have exchanged with is among those given."""
    if call.peer is not None:
        return call.peer in given
    if call.batch:
        return not given.isdisjoint(call.batch)
    return not call.members or len(given.intersection(call.members)) > 1


def _channel(call: CommunicationCall) -> tuple[object, ...]:
    if call.is_transfer:
        ends = (call.rank, call.peer) if call.name == "send" else (call.peer, call.rank)
        return (call.group, call.bytes, *ends)
    return (call.group, call.members, call.family)


def _by_order(summaries: dict[int, TraceSummary]) -> Iterator[Match]:
    """A group's ranks issue its collectives in the same order, within each step."""
    queues: dict[object, dict[int, list[CommunicationCall]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for summary in summaries.values():
        for call in summary.calls:
            if call.peer is not None or not (call.is_transfer or call.batch is not None):
                place = (call.sequence, None) if call.sequence >= 0 else (None, call.step)
                queues[_channel(call), place][call.rank].append(call)
    for by_rank in queues.values():
        if len(by_rank) > 1 and len({len(queue) for queue in by_rank.values()}) == 1:
            yield from (list(match) for match in zip(*by_rank.values(), strict=True))


def _align(summaries: dict[int, TraceSummary], matches: list[Match]) -> dict[int, int]:
    """A collective ends on all its ranks at nearly the same time, whatever their clocks say."""
    earliest = min(summary.origin for summary in summaries.values())
    stated = {rank: summary.origin - earliest for rank, summary in summaries.items()}
    evidence: dict[int, list[tuple[CommunicationCall, Match]]] = defaultdict(list)
    for match in matches:
        for call in match:
            evidence[call.rank].append((call, match))
    shifts: dict[int, int] = {}
    while waiting := [rank for rank in summaries if rank not in shifts]:
        for rank in waiting:
            pairs = [
                (call, other)
                for call, match in evidence[rank]
                if (other := next((c for c in match if c.rank in shifts), None))
            ]
            if pairs:
                pairs = [pair for pair in pairs if pair[0].synchronises_all] or pairs
                host = summaries[rank].host_name
                local = bool(host) and host == summaries[pairs[0][1].rank].host_name
                carried = shifts[pairs[0][1].rank] - stated[pairs[0][1].rank]
                shifts[rank] = _shift(pairs, shifts, stated[rank] + carried, local)
                break
        else:
            shifts[waiting[0]] = stated[waiting[0]]
    return shifts


def _shift(
    pairs: list[tuple[CommunicationCall, CommunicationCall]],
    shifts: dict[int, int],
    stated: int,
    local: bool,
) -> int:
    """What to add to this rank's times: `stated`, unless the collectives contradict its clock."""
    gaps = [other.end + shifts[other.rank] - call.end for call, other in pairs]
    fitted = median_low(gaps)

    def impossible(shift: int) -> int:
        return sum(
            not _possible([call, other], {call.rank: shift, other.rank: shifts[other.rank]})
            for call, other in pairs
        )

    scatter = median_low([abs(gap - fitted) for gap in gaps])
    # If two files begin a step apart, their calls are paired one step off. The stated clocks then
    # line up the ends of the calls at least as well as the fitted offset does, and are kept.
    theirs = sorted(other.end + shifts[other.rank] for _, other in pairs)
    if median_low([_distance(call.end + stated, theirs) for call, _ in pairs]) <= scatter:
        return stated
    systematic = abs(fitted - stated) > 3 * scatter + _SLACK_NS
    systematic &= not local and pairs[0][0].synchronises_all
    contradictions_removed = impossible(stated) - impossible(fitted)
    return (
        fitted
        if contradictions_removed > 0 or (contradictions_removed == 0 and systematic)
        else stated
    )


def _distance(time: int, ordered: list[int]) -> int:
    at = bisect_left(ordered, time)
    return min(abs(time - near) for near in ordered[max(at - 1, 0) : at + 1])


def _possible(match: Match, shifts: dict[int, int]) -> bool:
    """No call can end before those that it depends on have begun."""
    if not match[0].is_transfer:
        return not match[0].synchronises_all or _overlap(match, shifts)
    send, recv = match if match[0].name == "send" else match[::-1]
    return send.start + shifts[send.rank] <= recv.end + shifts[recv.rank] + _SLACK_NS


def _overlap(match: Match, shifts: dict[int, int]) -> bool:
    """Whether there is an instant at which all the calls run."""
    last_start = max(call.start + shifts[call.rank] for call in match)
    ends = [call.end + shifts[call.rank] for call in match]
    # Calls that merely abut are different collectives, unless they also end together.
    together = max(ends) - min(ends) <= _TOGETHER_NS
    return last_start <= min(ends) + _SLACK_NS * together


def _by_time(
    calls: list[CommunicationCall], shifts: dict[int, int], given: set[int]
) -> Iterator[Match]:
    """For files that begin at different points, or do not say which ranks form a group."""
    channels: dict[object, list[CommunicationCall]] = defaultdict(list)
    for call in sorted(calls, key=lambda call: call.end + shifts[call.rank]):
        if has_partner(call, given):
            channels[_channel(call)].append(call)
    for queue in channels.values():
        match: dict[int, CommunicationCall] = {}
        for call in queue:
            first = next(iter(match.values()), call)
            if call.rank in match or not _overlap([first, call], shifts):
                if len(match) > 1:
                    yield list(match.values())
                match = {}
            match[call.rank] = call
        if len(match) > 1:
            yield list(match.values())


def _transfers_by_time(calls: list[CommunicationCall], shifts: dict[int, int]) -> Iterator[Match]:
    """Pairs each receive with the send of its size that ends nearest to it."""

    def end(call: CommunicationCall) -> int:
        return call.end + shifts[call.rank]

    calls = sorted(calls, key=end)
    sends: dict[int | None, list[CommunicationCall]] = defaultdict(list)
    for call in calls:
        if call.name == "send":
            sends[call.bytes].append(call)
    for recv in (call for call in calls if call.name == "recv"):
        queue = sends[recv.bytes]
        at, reach = bisect_left(queue, end(recv), key=end), 2 * len(shifts)
        near = [
            (abs(end(send) - end(recv)), i)
            for i in range(max(at - reach, 0), min(at + reach, len(queue)))
            if (send := queue[i]).rank != recv.rank
            and send.peer in (None, recv.rank)
            and recv.peer in (None, send.rank)
            and send.step == recv.step
            and _possible([send, recv], shifts)
        ]
        if near:
            yield [queue.pop(min(near)[1]), recv]


def _batches_by_time(calls: list[CommunicationCall], shifts: dict[int, int]) -> Iterator[Match]:
    """A pipeline's stages batch their transfers differently, so their order says nothing.

    A batch ends together with the one that it waited for last. The closest ends pair first.
    """
    ended = sorted(((call.end + shifts[call.rank], call) for call in calls), key=lambda x: x[0])
    pairs = [
        (later - end, [call, other])
        for i, (end, call) in enumerate(ended)
        for later, other in ended[i + 1 : i + 2 * len(shifts)]
        if later - end <= _TOGETHER_NS
        and _may_reach(call, other.rank)
        and _may_reach(other, call.rank)
        and _overlap([call, other], shifts)
    ]
    taken: set[CommunicationCall] = set()
    for _, pair in sorted(pairs, key=lambda pair: pair[0]):
        if taken.isdisjoint(pair):
            taken.update(pair)
            yield pair


def _may_reach(call: CommunicationCall, rank: int) -> bool:
    return rank in call.batch if call.batch else rank != call.rank

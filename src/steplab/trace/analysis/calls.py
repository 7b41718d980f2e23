"""Finds one rank's collective calls, sends and receives."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from steplab.trace.analysis.activity import Activity
from steplab.trace.analysis.communication import NCCL, function_name, is_collective
from steplab.trace.analysis.costs import element_bytes, tensor_type
from steplab.trace.analysis.spans import Ints, Mask, pick
from steplab.trace.analysis.work import COMM
from steplab.trace.events import CollectiveInfo, EventKind, Trace

_KERNEL = re.compile(r"AllReduce|AllGather|ReduceScatter|Broadcast|SendRecv|AllToAll|Reduce")
_POSTS = r"^c10d::(send|recv)"
_EQUAL_SIZES = ("all_reduce", "broadcast")


@dataclass(slots=True, eq=False)
class CommunicationCall:
    rank: int
    start: int  # nanoseconds since the rank's first event
    end: int
    name: str
    family: str  # the same on every rank that takes part
    step: int  # or -1
    bytes: int | None
    group: str = ""
    members: tuple[int, ...] = ()  # empty if unknown
    sequence: int = -1
    peer: int | None = None
    batch: frozenset[int] | None = None  # of batched sends and receives: the peers, if known
    may_end_alone: bool = False  # a non-NCCL kernel that may be one-sided, such as an NVSHMEM put

    @property
    def is_transfer(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def synchronises_all(self) -> bool:
        """Whether no rank can finish before every rank has begun."""
        rooted = ("broadcast", "reduce", "gather", "scatter")
        partial = self.is_transfer or self.batch is not None or self.may_end_alone
        return not partial and self.name.lower() not in rooted


def find_calls(activity: Activity) -> list[CommunicationCall]:
    """In the order in which the host issued them."""
    calls = _gloo_calls(activity) + (_gpu_calls(activity) if activity.host.has_gpu else [])
    if activity.trace.world_size == 2:
        for call in calls:
            call.peer = 1 - call.rank if call.is_transfer else None
    return calls


def _gloo_calls(activity: Activity) -> list[CommunicationCall]:
    trace, rows = activity.trace, activity.host.annotations("^gloo:")
    starts, ends = activity.host.times(rows)
    # A transfer's annotation opens only after the operator has posted it.
    host = activity.host
    posts = host.spans(host.named(_POSTS))
    posted = posts.holds(starts) & host.test("^gloo:(send|recv)")[trace.name[rows]]
    starts[posted] = posts.starts[np.searchsorted(posts.starts, starts[posted], "right") - 1]
    columns = np.stack([rows, starts, ends, activity.steps.number_at(starts)], 1).tolist()
    calls = []
    for row, start, end, step in columns:
        name, size = _collective_name(trace, row), _input_bytes(trace, row)
        # Gloo's threads may begin two calls in either order, and it does not name the group.
        family = f"gloo {name} {size if name in _EQUAL_SIZES else ''}"
        calls.append(CommunicationCall(trace.rank, start, end, name, family, step, size))
    return calls


def _gpu_calls(activity: Activity) -> list[CommunicationCall]:
    trace, host, work = activity.trace, activity.host, activity.work
    chosen = np.flatnonzero((work.kind == COMM) & (trace.kind[work.row] == EventKind.KERNEL))
    chosen = chosen[np.argsort(work.launched[chosen], kind="stable")]
    launched, launch = work.launched[chosen], work.launch[chosen]
    annotations = host.annotations("^nccl:")
    annotation_starts, annotation_ends = host.times(annotations)
    latest = np.searchsorted(annotation_starts, launched, "right") - 1
    around = (launch >= 0) & (launched <= pick(annotation_ends, latest))
    columns = [
        work.row[chosen],
        pick(host.row, pick(host.parent, launch)),
        np.where(around, pick(annotations, latest), -1),
        work.start[chosen],
        work.end[chosen],
        activity.steps.number_at(launched),
    ]
    calls = []
    for row, operator, annotation, start, end, step in np.stack(columns, 1).tolist():
        family, alone = _family(trace.name_of(row))
        call = CommunicationCall(
            trace.rank, start, end, family, family, step, None, may_end_alone=alone
        )
        if annotation >= 0:
            call.name, call.bytes = (
                _collective_name(trace, annotation),
                _input_bytes(trace, annotation),
            )
        if details := trace.collectives.get(row) or trace.collectives.get(operator):
            _describe(call, details, trace)
        calls.append(call)
    _find_batches(activity, calls, launched, launch >= 0)
    return calls


@lru_cache(maxsize=1024)
def _family(kernel: str) -> tuple[str, bool]:
    """A name that the call has on every rank, and whether it may end before a peer's begins."""
    if NCCL.search(kernel):
        found = _KERNEL.search(kernel)
        return found[0] if found else "nccl", False
    name = function_name(kernel)
    return name, not is_collective(name)


def _find_batches(
    activity: Activity, calls: list[CommunicationCall], launched: Ints, linked: Mask
) -> None:
    """`batch_isend_irecv` posts its transfers first, and then launches one kernel for them all."""
    trace, host = activity.trace, activity.host
    posts = host.start[host.named(_POSTS)]
    posted = set(np.searchsorted(launched, posts).tolist())  # by the kernel that follows
    peers = defaultdict(set)
    for row, details in trace.collectives.items():
        if trace.kind[row] == EventKind.OPERATOR and (peer := _peer(details)) is not None:
            peers[int(np.searchsorted(launched, trace.start[row] - host.origin))].add(peer)
    for i, call in enumerate(calls):
        unnamed = call.name == "SendRecv" and i in posted and linked[i]
        if call.family == "SendRecv" and (call.name == "coalesced" or unnamed):
            call.name, call.bytes, call.batch = "send/recv", None, frozenset(peers[i])


def _peer(details: CollectiveInfo) -> int | None:
    peer = {"send": details.destination, "recv": details.source}.get(details.name, -1)
    return peer if peer >= 0 else None


def _describe(call: CommunicationCall, details: CollectiveInfo, trace: Trace) -> None:
    listed = (group.ranks for group in trace.groups if group.name == details.group)
    call.group, call.members = details.group, details.ranks or next(listed, ())
    if call.members and len(call.members) < details.group_size:  # a long list is cut short
        call.members = ()
    if details.name in ("send", "recv") or call.name == call.family:
        call.name = details.name
    if (size := element_bytes(details.dtype)) and details.elements_in >= 0:
        call.bytes = size * details.elements_in
    if call.is_transfer:
        call.peer = _peer(details)
    elif call.family != "SendRecv":  # batched transfers count apart, and differently on each rank
        call.sequence = details.sequence


def _collective_name(trace: Trace, row: int) -> str:
    name = trace.name_of(row).partition(":")[2].partition(" ")[0]
    return "recv" if name == "recvAnySource" else name


def _input_bytes(trace: Trace, row: int) -> int | None:
    inputs = trace.inputs_of(row)
    size = element_bytes(tensor_type(inputs) or "") if inputs else None
    if not (inputs and size and inputs.dims and isinstance(inputs.dims[0], tuple)):
        return None
    shape = inputs.dims[0]
    total = size * math.prod(shape) if all(isinstance(n, int) for n in shape) else -1
    return total if 0 <= total < 2**63 else None

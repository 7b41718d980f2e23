"""What keeps the device busy, and which operator each piece belongs to."""

from dataclasses import dataclass

import numpy as np

from steplab.trace import events
from steplab.trace.analysis import communication
from steplab.trace.analysis.host import HostEvents
from steplab.trace.analysis.spans import Ints, Mask, Spans, lookup, pick
from steplab.trace.result import NO_OPERATOR, UNLINKED, Kind

KINDS: tuple[Kind, ...] = ("compute", "comm", "memory")
COMPUTE, COMM, MEMORY = range(3)


@dataclass
class DeviceWork:
    """The GPU's events or, without a GPU, the operators' self-time intervals and gloo's calls."""

    row: Ints  # in the trace
    start: Ints
    end: Ints
    kind: Ints  # into KINDS
    launch: Ints  # the host's row of the call, or -1
    launched: Ints  # when; an estimate if there is no call
    owner: Ints  # the host's row of the operator, or -1
    label: Ints  # the operator's name, or what stands for it: into `labels`
    labels: list[str]

    def spans(self, chosen: Mask) -> Spans:
        return Spans.of(self.start[chosen], self.end[chosen])


def gpu_work(host: HostEvents, comm_pattern: str | None) -> DeviceWork:
    trace = host.trace
    rows = np.flatnonzero(trace.of_kind(*events.DEVICE_WORK))
    start, end = host.times(rows)
    calls = np.flatnonzero(~host.is_operator)
    launch = pick(calls, lookup(trace.correlation[host.row[calls]], trace.correlation[rows]))
    launched = np.where(launch >= 0, pick(host.start, launch), _guess_launches(host, rows, calls))
    owner = _owners(host, rows, launch)
    kind = np.where(trace.kind[rows] == events.EventKind.KERNEL, COMPUTE, MEMORY)
    kind[communication.on_gpu(host, rows, launch, owner, comm_pattern)] = COMM

    label = pick(host.name, owner, len(trace.names))
    label[(owner < 0) & (launch < 0)] += 1
    replayed = (owner < 0) & pick(host.named("GraphLaunch"), launch, False)
    label[replayed] = host.name[launch[replayed]]
    labels = [*trace.names, NO_OPERATOR, UNLINKED]
    return DeviceWork(rows, start, end, kind, launch, launched, owner, label, labels)


def _guess_launches(host: HostEvents, rows: Ints, calls: Ints) -> Ints:
    """Estimates launch times. Correlation ids increase, so a launch that is missing from the file
    came after the recorded launch with the next lower id."""
    numbers, wanted = host.trace.correlation[host.row[calls]], host.trace.correlation[rows]
    start = host.times(rows)[0]
    calls, numbers = calls[numbers >= 0], numbers[numbers >= 0]
    if not len(calls):
        return start
    order = np.argsort(numbers, kind="stable")
    earlier = pick(host.start[calls[order]], np.searchsorted(numbers[order], wanted) - 1)
    return np.where((wanted > 0) & (wanted < numbers.max()), np.minimum(earlier, start), start)


def _owners(host: HostEvents, rows: Ints, launch: Ints) -> Ints:
    """The innermost operator around the launch, or else the one with the same external id."""
    owner = pick(host.parent, launch)
    operators = np.flatnonzero(host.is_operator)
    ids = host.trace.external_id
    wanted = np.where(ids[rows] >= 0, ids[rows], pick(ids[host.row], launch))
    by_id = pick(operators, lookup(ids[host.row[operators]], wanted))
    # Some versions number launches and operators separately. So the ids are used only if, where
    # both are recorded, over 90% of the launches lie inside the operator with the same id.
    called = pick(host.start, launch)
    around = (pick(host.start, by_id) <= called) & (called <= pick(host.end, by_id))
    testable = (launch >= 0) & (by_id >= 0)
    trusted = not testable.any() or around[testable].mean() > 0.9
    precedes = pick(host.start, by_id) <= host.times(rows)[0]
    accepted = np.where(launch >= 0, around, trusted & precedes)
    owner = np.where((owner < 0) & accepted, by_id, owner)
    above = pick(host.parent, owner)
    wrapper = pick(host.named("^record_param_comms$"), owner, False)
    return np.where(wrapper & (above >= 0), above, owner)


def cpu_work(host: HostEvents, data: Spans, comm_pattern: str | None) -> DeviceWork:
    """Operators of the data loader are left out: their time is time spent waiting for data."""
    start, end, owner = host.self_time_intervals()
    kept = ~data.holds(host.start[host.root[owner]])
    start, end, owner = start[kept], end[kept], owner[kept]
    kind = np.where(communication.on_cpu(host, comm_pattern)[owner], COMM, COMPUTE)
    gloo = host.annotations("^gloo:")
    gloo_start, gloo_end = host.times(gloo)
    rows, start = np.append(host.row[owner], gloo), np.append(start, gloo_start)
    return DeviceWork(
        row=rows,
        start=start,
        end=np.append(end, gloo_end),
        kind=np.append(kind, np.full(len(gloo), COMM)),
        launch=np.full(len(rows), -1),
        launched=start,
        owner=np.append(owner, np.full(len(gloo), -1)),
        label=host.trace.name[rows].astype(np.int64),
        labels=host.trace.names,
    )

"""Finds the cause of each interval in which the device is idle."""

import numpy as np

from steplab.trace.analysis.communication import C10D
from steplab.trace.analysis.host import HostEvents
from steplab.trace.analysis.spans import Mask, Spans, Window, by_priority, pick, sums
from steplab.trace.analysis.work import DeviceWork
from steplab.trace.result import IDLE_CAUSES, HostDelay

_BACK_TO_BACK_NS = 10_000
_LAUNCH_LATENCY_NS = 10_000
_PAUSE_NS = 50_000_000


def idle_causes(host: HostEvents, work: DeviceWork, busy: Spans, data: Spans) -> dict[str, Spans]:
    """Disjoint spans by IDLE_CAUSES, which cover all time that is not busy."""
    claims = {"busy": busy}
    if host.has_gpu:
        claims |= {
            "queue": _queued(host, work, busy),
            "data": data,
            "rank": _awaiting_ranks(host),
            "sync": _after_blocking(host, work, busy),
        }
    else:
        claims["data"] = data
    parts = by_priority(claims | {"host": ~Spans.of()})
    return {cause: parts.get(cause, Spans.of()) for cause in IDLE_CAUSES}


def blocking_calls(host: HostEvents, work: DeviceWork) -> Mask:
    """The runtime calls in which the host waits for the device."""
    blocking = host.named(r"Synchronize|^(cuda|hip)Free$") & ~host.is_operator
    copies = host.test("DtoH|DeviceToHost|Pageable")[host.trace.name[work.row]] & (work.launch >= 0)
    copies &= work.start < pick(host.end, work.launch)
    blocking[work.launch[copies]] = True
    return blocking


def host_delay(host: HostEvents, waiting: Spans, window: Window) -> HostDelay:
    """`waiting` is the idle time whose cause is the host."""
    if not host.has_gpu:
        return HostDelay()
    waiting &= Spans.of(window[:1], window[1:])
    # Other threads, such as NCCL's watchdog and the loader's, do not delay launches.
    training = np.append(host.thread[host.named(r"^autograd::|Backward|Launch")], host.main_thread)
    rows = np.flatnonzero((host.parent < 0) & np.isin(host.thread, training))
    names = host.trace.names
    times = sums(host.name[rows], waiting.within(host.start[rows], host.end[rows]), len(names))
    largest = sorted(np.flatnonzero(times).tolist(), key=lambda i: (-times[i], names[i]))[:3]
    return HostDelay(
        paused_us=waiting.only(waiting.lengths >= _PAUSE_NS).total / 1000,
        outside_us=(waiting - host.spans(rows)).total / 1000,
        operators_us={names[i][:200]: float(times[i]) / 1000 for i in largest},
    )


def _queued(host: HostEvents, work: DeviceWork, busy: Spans) -> Spans:
    """The part of each gap in which the host has already launched the work that ends it.

    An idle GPU needs a few microseconds to start a kernel. That time is charged to the host.
    """
    starts, ends = np.append(0, busy.ends)[:-1], busy.starts
    launch = work.launch[np.searchsorted(work.start, ends)]
    since = np.maximum(starts, pick(host.end, launch))
    waited = (since == starts) | (ends - since > _LAUNCH_LATENCY_NS)
    queued = np.where(launch >= 0, waited, (ends - starts < _BACK_TO_BACK_NS) & (starts > 0))
    return Spans.of(since[queued], ends[queued])


def _awaiting_ranks(host: HostEvents) -> Spans:
    barriers = host.spans(host.named(r"^c10d::(monitored_)?barrier"))
    working = host.spans(host.top[~host.named(C10D)[host.top]])
    return barriers | (host.annotated("^gloo:") - working)


def _after_blocking(host: HostEvents, work: DeviceWork, busy: Spans) -> Spans:
    """Each blocking call, extended by the time that it waited for the GPU.

    The host was that far ahead of the GPU and has lost that lead, so idle time just after the call
    is still due to it.
    """
    launching = np.isin(host.thread, host.thread[work.launch[work.launch >= 0]])
    calls = blocking_calls(host, work) & (launching | (host.thread == host.main_thread))
    starts, ends = host.start[calls], host.end[calls]
    waited = busy.within(starts, ends)
    # A cudaFree may take far longer than it waits, as when it initialises CUDA. That is host work.
    ends = np.where(host.named("Free$")[calls], starts + waited, ends)
    return Spans.of(starts, ends + waited)

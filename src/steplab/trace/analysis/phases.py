"""Divides the host's time into data, forward, backward and optimizer."""

import numpy as np

from steplab.trace.analysis.host import LOADER, STEP, HostEvents
from steplab.trace.analysis.spans import Spans, by_priority, pick
from steplab.trace.result import PHASES

_BACKWARD = (
    r"^autograd::engine::|^torch::autograd::|^\w+Backward\d*$"
    r"|^torch(\.|::)distributed(\.ddp\.|::)reducer"
)
_TRANSFER = r"^aten::(to|_to_copy|copy_|pin_memory|empty\w*|record_stream|detach_?|lift_fresh)$"
_BLOCKED_NS = 1_000_000


def find_phases(host: HostEvents) -> dict[str, Spans]:
    """Disjoint spans by PHASES. `steplab::` annotations take priority over inferred phases."""
    explicit = by_priority({name: host.annotated(f"^steplab::{name}$") for name in PHASES[:-1]})
    data = _data(host)
    optimizer = host.annotated(r"^Optimizer\.(step|zero_grad)#")
    forward, backward = _passes(host, data | optimizer | explicit["data"])
    inferred = {"data": data, "optimizer": optimizer, "backward": backward, "forward": forward}
    claims = {f"explicit {name}": spans for name, spans in explicit.items()}
    claims |= {name: spans for name, spans in inferred.items() if not len(explicit[name])}
    parts = by_priority(claims | {"other": ~Spans.of()})
    return {name: parts.get(name, explicit.get(name, Spans.of())) for name in PHASES}


def _data(host: HostEvents) -> Spans:
    rows = host.annotations(LOADER)
    on_main = (host.trace.thread[rows] == host.main_thread) | (host.main_thread < 0)
    data = Spans.of(*host.times(rows[on_main]))
    if on_main.all():
        return data
    # A loader in another thread costs time only while the training threads are blocked.
    loading = np.isin(host.thread, host.trace.thread[rows[~on_main]])
    still = Spans.of(*host.times(rows[~on_main])) - host.spans(~loading)
    return data | still.only(still.lengths >= _BLOCKED_NS)


def _passes(host: HostEvents, elsewhere: Spans) -> tuple[Spans, Spans]:
    """The spans of the forward and backward passes.

    The forward pass is the sequence of operators that autograd recorded before a backward pass.
    """
    nodes = host.spans(host.named(_BACKWARD) & host.is_operator)
    top = host.top[host.thread[host.top] == host.main_thread]
    top = top[~(nodes | elsewhere).holds(host.start[top]) & ~host.named(_TRANSFER)[top]]
    if len(nodes):
        recorded = np.zeros(len(host.row), bool)
        recorded[host.root[host.trace.sequence[host.row] >= 0]] = True
        if recorded[top].any():
            top = top[recorded[top]]

    breaks = host.times(host.annotations(rf"{STEP}|^Optimizer\.step#"))[0]
    boundaries = np.append(nodes.starts, breaks)
    order = np.argsort(boundaries, kind="stable")
    boundaries, is_node = boundaries[order], order < len(nodes)
    runs, first, sizes = np.unique(
        np.searchsorted(boundaries, host.start[top], "right"), return_index=True, return_counts=True
    )
    starts, ends = host.start[top[first]], host.end[top[first + sizes - 1]]
    if not len(nodes):  # inference
        return Spans.of(starts, ends), nodes
    leads = pick(is_node, runs, False)
    forward = Spans.of(starts[leads], ends[leads]) | host.annotated(
        r"^(Distributed|FullySharded)DataParallel\.forward$"
    )

    gaps = Spans(nodes.ends[:-1], nodes.starts[1:])
    interruptions = forward | elsewhere | Spans.of(breaks, breaks + 1)
    return forward, nodes | gaps.only(interruptions.within(gaps.starts, gaps.ends) == 0)

"""Where the steps begin and end, on the host and on the device."""

import sys
from dataclasses import dataclass

import numpy as np

from steplab.core.errors import InputError
from steplab.trace.analysis.host import STEP, HostEvents
from steplab.trace.analysis.spans import Ints, Mask, Window, pick
from steplab.trace.analysis.work import COMPUTE, DeviceWork


@dataclass
class StepBoundaries:
    """Each step ends where the next begins, so there is one more edge than there are steps."""

    numbers: list[int]
    host_edges: Ints
    device_edges: Ints

    def number_at(self, host_times: Ints) -> Ints:
        """-1 outside the steps."""
        return np.array([-1, *self.numbers, -1])[
            np.searchsorted(self.host_edges, host_times, "right")
        ]


@dataclass
class StepSelection:
    numbers: list[int]
    host: Window
    device: Window


def find_steps(host: HostEvents, work: DeviceWork) -> StepBoundaries:
    """On the device a step begins once the host has begun it and earlier compute is done."""
    rows = host.annotations(STEP)
    numbers = np.array([int(host.trace.name_of(row).partition("#")[2]) for row in rows], np.int64)
    rising = numbers > np.maximum.accumulate(np.append(-1, numbers))[:-1]
    rows, numbers = rows[rising], numbers[rising]
    starts, ends = host.times(rows)
    if len(rows) > 1 and _is_stub(host, starts, ends):
        numbers, starts, ends = numbers[:-1], starts[:-1], ends[:-1]
    edges = np.append(starts, ends[-1:])
    on_device = edges
    if host.has_gpu and len(edges):
        on_device = _caught_up(work, work.kind == COMPUTE, edges)
        on_device[-1:] = _caught_up(work, work.kind >= 0, edges[-1:])
    return StepBoundaries(numbers.tolist(), edges, on_device)


def _is_stub(host: HostEvents, starts: Ints, ends: Ints) -> bool:
    """Whether the last step is a nearly empty one, between the last `prof.step()` and the stop."""
    counts = np.diff(np.searchsorted(np.sort(host.start[host.top]), np.append(starts, ends[-1])))
    return bool(counts[-1] < 0.05 * counts[:-1].mean())


def _caught_up(work: DeviceWork, chosen: Mask, edges: Ints) -> Ints:
    order = np.argsort(work.launched[chosen], kind="stable")
    done = np.maximum.accumulate(work.end[chosen][order])
    return np.asarray(
        np.maximum(edges, pick(done, np.searchsorted(work.launched[chosen][order], edges) - 1))
    )


def select(host: HostEvents, steps: StepBoundaries, wanted: range | None) -> StepSelection:
    """Raises InputError."""
    if wanted is not None and wanted.step != 1:
        raise InputError("the steps to analyse must be consecutive")
    places = [i for i, number in enumerate(steps.numbers) if wanted is None or number in wanted]
    if wanted and not places:
        has = _listed(steps.numbers[0], steps.numbers[-1]) if steps.numbers else "no steps"
        raise InputError(f"{host.trace.path} has {has}, not {_listed(wanted[0], wanted[-1])}")
    if not places:
        return StepSelection([], (0, host.length), (0, host.length))
    first, last = places[0], places[-1] + 1
    return StepSelection(
        steps.numbers[first:last],
        (int(steps.host_edges[first]), int(steps.host_edges[last])),
        (int(steps.device_edges[first]), int(steps.device_edges[last])),
    )


def _listed(first: int, last: int) -> str:
    if last >= sys.maxsize - 1:
        return f"steps from {first} on"
    return f"step {first}" if first == last else f"steps {first} to {last}"


def recorded_part(
    host: HostEvents, work: DeviceWork, steps: StepBoundaries
) -> StepSelection | None:
    """The part of the trace before its kernels stop, or None if they do not stop early.

    The rest would look like idle time. A file that is cut off loses its kernels first, and CUPTI
    stops recording once its buffers are full.
    """
    if not len(work.row):
        return None
    last = int(work.launched.max())
    complete_steps = int(np.searchsorted(steps.host_edges[1:], last, "right"))
    if not (host.trace.cut_off or _launches_stop(host, steps, last)):
        return None
    if complete_steps:
        part = select(host, steps, range(steps.numbers[complete_steps - 1] + 1))
        return part if complete_steps < len(steps.numbers) else None
    return StepSelection([], (0, last), (0, int(work.end.max())))


def _launches_stop(host: HostEvents, steps: StepBoundaries, last: int) -> bool:
    """Whether the last step has the usual number of operators, but no recorded launch."""
    if not host.has_gpu or len(steps.numbers) < 2 or last >= steps.host_edges[-2]:
        return False
    counts = np.diff(np.searchsorted(np.sort(host.start[host.top]), steps.host_edges))
    return bool(counts[-1] > 0.5 * counts[:-1].mean())

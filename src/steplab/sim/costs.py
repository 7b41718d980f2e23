"""The pipeline planner's inputs: the times and sizes of a model's parts and of the machine."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import median

import msgspec

ACTION_SECONDS = 3e-4
"""The host time of torch's pipeline runtime for each forward or backward action."""


class OperatorGroup(msgspec.Struct, frozen=True):
    """The operators between two neighbouring possible cuts, for one micro-batch."""

    forward: float
    backward: float
    """The whole backward pass."""
    backward_weights: float
    """The part of `backward` that zero-bubble can defer."""
    optimizer: float
    resident_bytes: int
    """Weights, gradients and optimizer state of the parameters that only this group uses."""
    activation_bytes: int
    """Kept from the forward pass to the backward pass."""
    working_bytes: int
    """Held only while the group runs."""
    sent_bytes: int
    """What crosses a cut after this group."""
    sent_tensors: int
    shared: dict[str, int] = {}
    """The size of each parameter that other groups use too."""


class LinkCost(msgspec.Struct, frozen=True):
    latency: float
    per_byte: float
    free_bytes: int = 0

    def seconds(self, size: float) -> float:
        return self.latency + self.per_byte * max(0, size - self.free_bytes)


class MachineCosts(msgspec.Struct, frozen=True):
    ranks: int
    link: LinkCost
    action_overhead: float
    """Host time for each forward or backward action."""
    resident_factor: float
    """Bytes held for each byte of a shared parameter, on each rank that uses it."""
    optimizer_per_byte: float
    """Optimizer time for each byte of a shared parameter."""
    alone_speed: float = 1.0
    """How much faster a rank runs while the others idle. Costs are those with all ranks busy."""
    memory_limit: int | None = None
    """For each rank."""
    cores_copy: bool = False
    """Whether a message also uses the cores of its sender and receiver, as with Gloo."""


def fit_link(samples: Sequence[tuple[int, float]]) -> LinkCost:
    """Fits a link to timings of (bytes, seconds).

    It minimises relative errors, because the sizes span orders of magnitude. The errors are not
    squared, so that one disturbed timing does not move the line.
    """
    by_size: dict[int, list[float]] = defaultdict(list)
    for size, seconds in samples:
        by_size[size].append(seconds)
    if not by_size:
        raise ValueError("a link cannot be fitted without timings")
    points = sorted((size, median(times)) for size, times in by_size.items())
    return min(
        _links_through(points),
        key=lambda link: round(sum(abs(link.seconds(s) - t) / max(t, 1e-9) for s, t in points), 9),
    )


def _links_through(points: list[tuple[int, float]]) -> Iterator[LinkCost]:
    """The candidates, simplest first. A best fit in absolute error passes through some points."""
    yield from (LinkCost(seconds, 0.0) for _, seconds in points)
    yield from (LinkCost(0.0, seconds / size) for size, seconds in points if size)
    for (small, quick), (large, slow) in itertools.combinations(points, 2):
        per_byte = (slow - quick) / (large - small)
        if per_byte <= 0:
            continue
        intercept = quick - per_byte * small
        if intercept >= 0:
            yield LinkCost(intercept, per_byte)
        for size, latency in points:
            if size <= small and latency > intercept:
                yield LinkCost(latency, per_byte, round((latency - intercept) / per_byte))

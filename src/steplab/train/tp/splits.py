"""Follows a dimension that is split over the ranks through the calls of a graph."""

import heapq
from collections.abc import Callable
from dataclasses import dataclass, field

from steplab.train.tp.graph import CannotSplit, TracedCall, TracedTensor


@dataclass(frozen=True)
class SplitDim:
    """A dimension that consists of `sections`, each of which is cut into `parts` equal pieces."""

    dim: int
    sections: tuple[int, ...]
    parts: int

    def at(self, dim: int) -> "SplitDim":
        return SplitDim(dim, self.sections, self.parts)


Splits = dict[TracedTensor, SplitDim]


@dataclass
class CallOnParts:
    """How a call runs on one rank's part of its operands."""

    outputs: list[SplitDim | None]
    scaled: tuple[int, ...] = ()
    """The leaves of its arguments that are sizes along the split dimension."""
    sliced: Splits = field(default_factory=dict)
    """The replicated operands of which a rank takes its own part."""


@dataclass
class Spread:
    """All that is split in consequence of some tensors being split."""

    splits: Splits = field(default_factory=dict)
    calls: dict[TracedCall, CallOnParts] = field(default_factory=dict)


def propagate(sources: Splits, rule: Callable[[TracedCall, Splits], CallOnParts]) -> Spread:
    """Applies `rule` to each call that has a split operand, in order. It raises CannotSplit."""
    spread = Spread(dict(sources))
    waiting: list[int] = []
    queued: dict[int, TracedCall] = {}

    def queue_consumers(value: TracedTensor) -> None:
        for node in value.consumers:
            if node.index < 0:
                raise CannotSplit("is called from outside Python", node)
            if queued.setdefault(node.index, node) is node and node.index not in waiting:
                heapq.heappush(waiting, node.index)

    for value in sources:
        queue_consumers(value)
    while waiting:
        node = queued[heapq.heappop(waiting)]
        spread.calls[node] = call = rule(node, spread.splits)
        for value, split in zip(node.outputs, call.outputs, strict=False):
            if split is not None:
                spread.splits[value] = split
                queue_consumers(value)
    return spread

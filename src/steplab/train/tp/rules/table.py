"""The table of rules, and the labelling of dimensions that most of them use."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from typing import Any

from steplab.train.tp.graph import CannotSplit, TracedCall, TracedTensor, flatten
from steplab.train.tp.splits import CallOnParts, SplitDim, Splits

Rule = Callable[[TracedCall, Splits], CallOnParts]
Labels = Sequence[Hashable]
RULES: dict[str, Rule] = {}


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def mixes(node: TracedCall) -> CannotSplit:
    return CannotSplit("works across the split dimension", node)


def uneven(node: TracedCall) -> CannotSplit:
    return CannotSplit("needs a dimension that does not divide over the ranks", node)


def by_labels(
    node: TracedCall, splits: Splits, operands: Iterable[tuple[TracedTensor, Labels]], out: Labels
) -> CallOnParts:
    operands = list(operands)
    found = {(labels[splits[x].dim], splits[x].at(0)) for x, labels in operands if x in splits}
    labelled = {value for value, _ in operands}
    if len(found) != 1 or any(x in splits and x not in labelled for x in node.inputs):
        raise mixes(node)
    ((label, split),) = found
    if label is None or label not in out:
        raise mixes(node)
    sliced = {}
    for value, labels in operands:
        if label in labels and value.shape[dim := labels.index(label)] > 1:
            if labels.count(label) > 1 or value.shape[dim] != sum(split.sections):
                raise mixes(node)
            if value not in splits:
                sliced[value] = split.at(dim)
    return CallOnParts([split.at(out.index(label))] * len(node.outputs), sliced=sliced)


def from_the_end(value: TracedTensor) -> list[Hashable]:
    return list(range(-value.ndim, 0))


def along(
    node: TracedCall, splits: Splits, dims: Any, operands: Sequence[TracedTensor] | None = None
) -> CallOnParts:
    """A call that broadcasts its operands, and works across `dims` only."""
    operands = operands or node.inputs
    ndim, out = operands[0].ndim, from_the_end(node.outputs[0])
    if not all(isinstance(dim, int) for dim in flatten(dims)):
        raise mixes(node)
    crossed = {dim % ndim - ndim for dim in flatten(dims)}
    kept = [None if label in crossed else label for label in out]
    return by_labels(node, splits, ((x, from_the_end(x)) for x in operands), kept)


def reordered(node: TracedCall, splits: Splits, order: Labels) -> CallOnParts:
    return by_labels(node, splits, [(node.inputs[0], list(range(node.inputs[0].ndim)))], order)


def section_range(node: TracedCall, split: SplitDim, start: int, stop: int) -> SplitDim:
    """A range of the split dimension, which must consist of whole sections."""
    bounds = [0, *accumulate(split.sections)]
    if start not in bounds or stop not in bounds or start >= stop:
        raise mixes(node)
    sections = split.sections[bounds.index(start) : bounds.index(stop)]
    return SplitDim(split.dim, sections, split.parts)

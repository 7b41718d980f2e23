"""Finds where to sum the partial gradients that split calls send to their replicated operands.

A tensor whose every use gives a partial gradient passes one on to what it was computed from. The
sum is taken as far up as possible within the region's module: once for an argument that q, k and v
share, and for a weight only at the end of the step.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from steplab.train.tp.graph import (
    CLOSED,
    ENTER,
    LAYER,
    RESULT,
    CannotSplit,
    Key,
    ModuleRun,
    PassGraph,
    TracedCall,
    TracedTensor,
)

_HEAVY = {LAYER, CLOSED, "linear", "conv1d", "conv2d", "conv3d"}


@dataclass
class GradientSums:
    arguments: list[TracedCall]
    """The ENTER nodes whose gradients are summed in the backward pass."""
    parameters: list[str]


def place_sums(
    graph: PassGraph,
    partial_uses: dict[TracedCall, list[TracedTensor]],
    owners: Iterable[ModuleRun | None],
    excluded: Collection[TracedTensor],
) -> GradientSums:
    """`partial_uses` has the replicated operands of each split call. No tensor in `excluded` may
    get a partial gradient. Raises CannotSplit at a call for whose operand there is no place."""
    live = _with_gradients(graph)
    wanted = {value for values in partial_uses.values() for value in values} & live
    partial = _ancestors(wanted, live, partial_uses) - set(excluded) - _before(graph, owners)
    entries = _entries_by_argument(graph)
    while unfit := {
        value for value in partial if not _can_be_partial(value, partial, live, partial_uses)
    } or _unlike_other_calls(entries, partial, live):
        partial -= unfit
    for node, values in partial_uses.items():
        if any(value in live and value not in partial for value in values):
            raise CannotSplit("takes a tensor that calls outside the split part use too", node)
    sums = [
        node
        for node in graph.nodes
        if node.name == ENTER and node.outputs[0] in partial and node.inputs[0] not in partial
    ]
    return GradientSums(sums, [name for name, x in graph.parameters.items() if x in partial])


def _with_gradients(graph: PassGraph) -> set[TracedTensor]:
    """The tensors that the loss may be differentiated by."""
    live: set[TracedTensor] = set()
    for node in reversed(graph.nodes):
        live.update(x for x in node.outputs if any(user.index < 0 for user in x.consumers))
        if node.name == RESULT or not live.isdisjoint(node.outputs):
            live.update(value for value in node.inputs if value.differentiable)
    return {value for value in live if value.differentiable}


def _ancestors(
    values: set[TracedTensor], live: set[TracedTensor], split_calls: Collection[TracedCall]
) -> set[TracedTensor]:
    found: set[TracedTensor] = set()
    waiting = list(values)
    while waiting:
        value = waiting.pop()
        if value not in found and value in live and value.producer not in split_calls:
            found.add(value)
            waiting += value.producer.inputs if value.producer else ()
    return found


def _before(graph: PassGraph, owners: Iterable[ModuleRun | None]) -> set[TracedTensor]:
    """The activations that come into the regions' modules. Going further up would make the
    gradients of large weights partial. A table of position biases is not among them."""
    activations: set[TracedTensor] = set()
    convolved: set[TracedTensor] = set()
    for node in graph.nodes:
        if node.name in _HEAVY or not activations.isdisjoint(node.inputs):
            activations.update(node.outputs)
        if node.name.startswith("conv") and node.inputs[0].ndim > 3:
            convolved.update(node.outputs)
    entries = (node for run in owners if run for node in run.entries)
    return convolved | {
        node.inputs[0] for node in entries if node.inputs[0] in activations or _feeds_layer(node)
    }


def _feeds_layer(node: TracedCall) -> bool:
    users = node.outputs[0].consumers
    return any(user.target or (user.name == ENTER and _feeds_layer(user)) for user in users)


def _can_be_partial(
    value: TracedTensor,
    partial: set[TracedTensor],
    live: set[TracedTensor],
    partial_uses: dict[TracedCall, list[TracedTensor]],
) -> bool:
    def all_partial(values: list[TracedTensor]) -> bool:
        return all(each in partial for each in values if each in live)

    for user in value.consumers:
        if user in partial_uses:
            if value not in partial_uses[user]:
                return False
        elif (
            user.index < 0
            or user.name in (RESULT, "register_hook")
            or not all_partial(user.outputs)
        ):
            return False
    if (producer := value.producer) is None:
        return value.parameter is not None
    if producer.name == ENTER and not value.overwritten:
        return True
    return all_partial(producer.inputs) and all_partial(producer.outputs)


def _entries_by_argument(graph: PassGraph) -> list[list[TracedCall]]:
    found: dict[tuple[str, Key], list[TracedCall]] = defaultdict(list)
    for run in graph.runs:
        for node in run.entries:
            for key in node.keys:
                found[run.name, key].append(node)
    return [nodes for nodes in found.values() if len(nodes) > 1]


def _unlike_other_calls(
    entries: list[list[TracedCall]], partial: set[TracedTensor], live: set[TracedTensor]
) -> set[TracedTensor]:
    """A module that sums an argument's gradient does so in all its calls."""
    unfit: set[TracedTensor] = set()
    for nodes in entries:
        pairs = [(node.inputs[0], node.outputs[0]) for node in nodes if node.outputs[0] in live]
        if any(inner in partial and outer not in partial for outer, inner in pairs):
            possible = all(inner in partial for _, inner in pairs)
            unfit.update(outer if possible else inner for outer, inner in pairs)
    return unfit & partial

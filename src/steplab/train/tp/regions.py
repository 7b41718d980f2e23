"""Finds the regions: column-wise layers, the calls on their split outputs, and row-wise layers."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

from torch import nn

from steplab.train.tp import given
from steplab.train.tp.graph import (
    ENTER,
    LAYER,
    CannotSplit,
    ModuleRun,
    PassGraph,
    TracedCall,
    TracedTensor,
    common_run,
)
from steplab.train.tp.rules import call_on_parts
from steplab.train.tp.rules.arithmetic import ATTENTION
from steplab.train.tp.splits import CallOnParts, SplitDim, Splits, Spread, propagate

Sections = dict[str, tuple[int, ...]]
"""For each layer, the sections of its split dimension."""

_MAX_EQUAL_SECTIONS = 4
_CUTS = {ENTER, "split", "split_with_sizes", "chunk", "tensor_split"}


@dataclass(eq=False)
class SplitRegion:
    columns: Sections = field(default_factory=dict)
    rows: Sections = field(default_factory=dict)
    closed: str | None = None
    """Instead of layers, one module that takes whole tensors and returns a partial sum."""
    spread: Spread = field(default_factory=Spread)
    """It includes the nodes of the layers."""
    owners: list[ModuleRun | None] = field(default_factory=list)
    """For each time that the region runs, the innermost module around it."""

    @property
    def layers(self) -> list[str]:
        return [self.closed] if self.closed else [*self.columns, *self.rows]


def closed_region(graph: PassGraph, name: str) -> SplitRegion:
    calls = graph.calls[name]
    spread = Spread(calls={node: CallOnParts([None]) for node in calls})
    return SplitRegion(closed=name, spread=spread, owners=[common_run([node]) for node in calls])


def owns_weights(graph: PassGraph, name: str) -> bool:
    """Whether nothing but this layer uses its weights."""
    weights = (value for value in graph.calls[name][0].inputs if value.parameter)
    return all(node.target == name for value in weights for node in value.consumers)


def head_counts(model: nn.Module, region: SplitRegion) -> dict[tuple[str, str], int]:
    """The attributes of the region's modules that count its heads. The proof checks them."""
    sizes = {size for split in region.spread.splits.values() for size in split.sections}
    modules = {node.module for node in region.spread.calls if node.name not in (ENTER, LAYER)}
    return {
        (module, name): value
        for module in modules
        for name, value in vars(model.get_submodule(module)).items()
        if type(value) is int and value in sizes and not name.startswith("_")
        if "head" in name and not name.endswith(("dim", "size"))
    }


def projections(graph: PassGraph) -> dict[str, str]:
    """The layers that a module calls around its attention, each with the style in which it can be
    split by itself. That is what remains where the heads do not divide over the ranks."""
    attends = {
        node.stack[-1]: node.index
        for node in graph.nodes
        if node.stack and node.outputs
        if node.name == ATTENTION or (node.name == "softmax" and node.outputs[0].ndim > 3)
    }
    return {
        name: given.GATHERED if node.index < attends[node.stack[-2]] else given.SPLIT_INPUT
        for name, (node, *_) in graph.calls.items()
        if len(node.stack) > 1 and node.stack[-2] in attends
    }


class RegionFinder:
    """`allows(layer, role)` says whether a layer may be a "column" or a "row"."""

    def __init__(self, graph: PassGraph, ranks: int, allows: Callable[[str, str], bool]) -> None:
        self._graph, self._ranks = graph, ranks
        self._allows = lambda name, role: allows(name, role) and owns_weights(graph, name)
        self.reasons: dict[str, str] = {}
        """Why each layer that was tried begins no region."""

    def regions(self) -> list[SplitRegion]:
        found: list[SplitRegion] = []
        for name, calls in self._graph.calls.items():
            is_row = any(name in region.rows for region in found)
            if calls[0].name != LAYER or is_row or not self._allows(name, "column"):
                continue
            try:
                region = self._alone(name)
                met = [other for other in found if _overlap(region, other)]
                if met:
                    columns = {k: v for other in (*met, region) for k, v in other.columns.items()}
                    region = self._region(columns)
            except CannotSplit as error:
                self.reasons[name] = str(error)
            else:
                found = [other for other in found if other not in met] + [region]
        return found

    def _alone(self, name: str) -> SplitRegion:
        """The region of one layer, which takes its part of every other operand."""
        errors = []
        for sections in self._possible_sections(self._graph.calls[name][0]):
            try:
                return self._region({name: sections})
            except CannotSplit as error:
                errors.append(error)
        if not errors:
            raise CannotSplit(f"its output features do not divide by {self._ranks}")
        raise max(errors, key=lambda error: error.node.index if error.node else 0)

    def _possible_sections(self, node: TracedCall) -> Iterator[tuple[int, ...]]:
        width = node.outputs[0].shape[-1]
        equal = [(width // n,) * n for n in range(1, _MAX_EQUAL_SECTIONS + 1)]
        for sections in dict.fromkeys([*equal, *_sections_in_use(node)]):
            if sum(sections) == width and not any(size % self._ranks for size in sections):
                yield sections

    def _region(self, columns: Sections) -> SplitRegion:
        region = SplitRegion(columns)
        firsts = [node for name in columns for node in self._graph.calls[name]]
        sources = {
            out: SplitDim(out.ndim - 1, columns[node.target], self._ranks)
            for node in firsts
            for out in node.outputs
        }
        region.spread = propagate(sources, lambda node, splits: self._call(region, node, splits))
        calls = region.spread.calls
        narrows = firsts[0].outputs[0].shape[-1] < firsts[0].inputs[0].shape[-1]
        if narrows and all(node.name in (ENTER, LAYER) for node in calls):
            # Such as LoRA's two factors, which are better left to the region around them.
            raise CannotSplit("it only feeds another layer")
        if not region.rows:
            raise CannotSplit("its output reaches no other linear layer")
        for name in region.rows:
            for node in self._graph.calls[name]:
                if node not in calls or calls[node].outputs != [None]:
                    raise CannotSplit("also runs on tensors that are not split", node)
        calls |= {node: CallOnParts([sources[node.outputs[0]]]) for node in firsts}
        region.owners = [common_run(nodes) for nodes in _connected(region.spread)]
        return region

    def _call(self, region: SplitRegion, node: TracedCall, splits: Splits) -> CallOnParts:
        split = splits.get(node.inputs[0])
        if node.name == LAYER and node.target in region.columns:
            raise CannotSplit("takes a tensor that is already split", node)
        if node.name == LAYER and split and split.dim == node.inputs[0].ndim - 1:
            if not self._allows(node.target, "row"):
                raise CannotSplit("cannot be row-wise in this plan", node)
            if region.rows.setdefault(node.target, split.sections) != split.sections:
                raise CannotSplit("takes tensors that are split in different ways", node)
            return CallOnParts([None])
        call = call_on_parts(node, splits)
        streams = [x for x in call.sliced if call.sliced[x].dim == x.ndim - 1]
        if node.name == "add" and any(_is_residual(node, value) for value in streams):
            raise CannotSplit("adds it to the residual stream", node)
        widths = [sum(sections) for sections in region.columns.values()]
        for part in call.sliced.values():
            # With several sections, their size must be one of the model's, and not the batch's.
            size, *others = part.sections
            if others and (set(others) != {size} or all(width % size for width in widths)):
                raise CannotSplit("takes a whole tensor whose parts cannot be told apart", node)
        return call


def _is_residual(node: TracedCall, operand: TracedTensor) -> bool:
    """Whether the call's other operands were computed from this one."""
    waiting = [value for value in node.inputs if value is not operand]
    while operand.producer and operand.producer.name == ENTER:
        operand = operand.producer.inputs[0]
    seen: set[TracedTensor] = set()
    while waiting and operand.producer:
        value = waiting.pop()
        if value is operand:
            return True
        if value not in seen and value.producer and value.producer.index > operand.producer.index:
            seen.add(value)
            waiting += value.producer.inputs
    return False


def _overlap(one: SplitRegion, other: SplitRegion) -> bool:
    return not one.spread.calls.keys().isdisjoint(other.spread.calls)


def _sections_in_use(node: TracedCall) -> Iterator[tuple[int, ...]]:
    """The unequal sections that the model cuts a fused layer's output into."""
    width, bounds = node.outputs[0].shape[-1], {0}
    users = list(node.outputs[0].consumers)
    for user in users:
        if len(user.outputs) > 1:
            # The heads may have become a dimension of their own before they are cut.
            for dim in range(user.outputs[0].ndim):
                counts = [out.shape[dim] for out in user.outputs]
                yield tuple(count * width // max(1, sum(counts)) for count in counts)
        elif user.name == "getitem" and isinstance(last := _last(user.args[1]), slice):
            with suppress(TypeError):
                bounds.update(last.indices(width)[:2])
        elif user.name in (ENTER, "view", "transpose", "reshape"):
            users += user.outputs[0].consumers
    for cuts in (bounds, _nested_cuts(node.outputs[0])):
        yield tuple(stop - start for start, stop in pairwise(sorted({0, *cuts, width})))


def _nested_cuts(value: TracedTensor) -> set[int]:
    """Where its features are cut, and its pieces in turn, as when one layer gives q, k, v and both
    halves of a gated MLP."""
    cuts: set[int] = set()
    for user in value.consumers:
        widths = [out.shape[-1] for out in user.outputs if out.shape[:-1] == value.shape[:-1]]
        if user.name in _CUTS and sum(widths) == value.shape[-1]:
            for out, start in zip(user.outputs, accumulate(widths, initial=0), strict=False):
                cuts |= {start + cut for cut in (0, *_nested_cuts(out))}
    return cuts


def _last(index: object) -> object:
    return index[-1] if isinstance(index, tuple) and index else index


def _connected(spread: Spread) -> list[list[TracedCall]]:
    """A region's nodes, by the call of it that they belong to. A shared layer has several."""
    groups: dict[TracedCall, list[TracedCall]] = {}
    for node in sorted(spread.calls, key=lambda each: each.index):
        joined = [node]
        for value in node.inputs:
            if value in spread.splits and value.producer and groups[value.producer] is not joined:
                joined += (other := groups[value.producer])
                groups |= dict.fromkeys(other, joined)
        groups[node] = joined
    return list({id(group): group for group in groups.values()}.values())

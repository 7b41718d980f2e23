"""Sequence parallelism: finds the runs of blocks in which positions meet only inside regions.

The first block's input is split by position, and the last one's output is gathered, so the code
around the blocks sees whole shapes. A region gathers its input, and scatters its summed output.
"""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import takewhile

from steplab.train.tp.graph import CLOSED, CannotSplit, ModuleRun, PassGraph, TracedCall
from steplab.train.tp.rules import call_on_parts
from steplab.train.tp.splits import CallOnParts, SplitDim, Splits, Spread, propagate


@dataclass(eq=False)
class BlockSpan:
    blocks: list[ModuleRun]
    entry: TracedCall
    """The argument that is split."""
    spread: Spread = field(default_factory=Spread)
    gathers: list[TracedCall] = field(default_factory=list)
    scatters: list[TracedCall] = field(default_factory=list)
    whole_runs: list[ModuleRun] = field(default_factory=list)
    """Submodules that run on all positions: their arguments are gathered, and results scattered."""
    joins: list[TracedCall] = field(default_factory=list)
    """Those arguments."""

    def contains(self, node: TracedCall) -> bool:
        return self.blocks[0].start <= node.index < self.blocks[-1].end


def block_runs(
    graph: PassGraph, blocks: Collection[str], ends: Collection[TracedCall]
) -> list[list[ModuleRun]]:
    """The calls of the blocks in which a region ends, by the list that the blocks are in."""
    around = {run for node in ends for run in node.stack}
    found: list[list[ModuleRun]] = []
    for run in graph.runs:
        if run.name in blocks and run in around:
            if not found or found[-1][-1].name.rpartition(".")[0] != run.name.rpartition(".")[0]:
                found.append([])
            found[-1].append(run)
    return found


class SpanFinder:
    def __init__(
        self,
        graph: PassGraph,
        samples: int | None,
        sums: Collection[TracedCall],
        ends: Collection[TracedCall],
        whole: Collection[TracedCall],
    ) -> None:
        """Regions begin at `sums` and end at `ends`. The calls in `whole` need all positions."""
        self._graph, self._samples = graph, samples
        self._sums, self._ends, self._whole = set(sums), ends, whole
        self._calls = Counter(run.name for run in graph.runs)

    def span(self, blocks: list[ModuleRun], gathers_for_experts: bool) -> BlockSpan:
        """Raises CannotSplit at the first call that needs all positions. A mixture of experts may
        get all of them instead, which takes two more collectives."""
        entry = next((node for node in blocks[0].entries if node.outputs[0].ndim == 3), None)
        if entry is None or entry in self._sums or entry.outputs[0].overwritten:
            raise CannotSplit(f"{blocks[0].name} has no input that can be split by position")
        span, hidden = BlockSpan(blocks, entry), entry.outputs[0]
        dim = 0 if hidden.shape[1] == self._samples != hidden.shape[0] else 1
        if (length := hidden.shape[dim]) < 3:
            raise CannotSplit(f"{blocks[0].name} gets fewer than 3 positions")
        if gathers_for_experts:
            span.whole_runs = self._mixtures(span)
        span.scatters = [
            node
            for node in self._ends
            if span.contains(node) and node.outputs[0].shape[:-1] == hidden.shape[:-1]
            if not any(run in node.stack for run in span.whole_runs)
        ]
        sources = [hidden, *(node.outputs[0] for node in span.scatters)]
        sources += [x for run in span.whole_runs for x in run.outputs.values() if x.ndim == 3]
        # With one part for each position, no call may treat positions in groups.
        split = SplitDim(dim, (length,), length)
        span.spread = propagate(
            dict.fromkeys(sources, split), lambda *call: self._call(span, *call)
        )
        self._require_one_path(span)
        return span

    def _mixtures(self, span: BlockSpan) -> list[ModuleRun]:
        """The modules around stacked experts that take and return the block's hidden states."""
        found, hidden = [], span.entry.outputs[0].shape
        for node in self._graph.nodes[span.blocks[0].start : span.blocks[-1].end]:
            if node.name == CLOSED and node.outputs[0].ndim == 2:
                inner = takewhile(lambda run: run not in span.blocks, reversed(node.stack))
                found += [
                    run
                    for run in inner
                    if {x.shape for x in run.outputs.values() if x.ndim == 3} == {hidden}
                ][:1]
        return list(dict.fromkeys(found))

    def _call(self, span: BlockSpan, node: TracedCall, splits: Splits) -> CallOnParts:
        operands = [value for value in node.inputs if value in splits]
        if not span.contains(node):
            if not set(operands) <= set(span.blocks[-1].outputs.values()):
                raise CannotSplit("uses a tensor from between the blocks", node)
            return CallOnParts([])
        if node in self._sums or any(node in run.entries for run in span.whole_runs):
            if len(splits[operands[0]].sections) > 1:
                raise CannotSplit("has the positions of all samples in one dimension", node)
            (span.gathers if node in self._sums else span.joins).append(node)
            return CallOnParts([])
        if node in self._whole or any(run in node.stack for run in span.whole_runs):
            raise CannotSplit("needs all positions", node)
        call = call_on_parts(node, splits)
        if call.sliced:
            raise CannotSplit("takes a tensor that has all positions", node)
        return call

    def _require_one_path(self, span: BlockSpan) -> None:
        """Each module that gathers or scatters must run exactly once in every pass."""
        changed = [node.target or node.module for node in (*span.gathers, *span.scatters)]
        for name in (*(run.name for run in (*span.blocks, *span.whole_runs)), *changed):
            if self._calls[name] > 1:
                raise CannotSplit(f"{name} runs more than once in a pass")
        splits = span.spread.splits
        if any(
            len(splits[x].sections) > 1 for x in span.blocks[-1].outputs.values() if x in splits
        ):
            raise CannotSplit(f"{span.blocks[-1].name} returns all samples in one dimension")
        if len(span.blocks) == 1:
            return
        first, inside = span.blocks[0], set(span.blocks)
        for node in self._graph.nodes[first.end : span.blocks[-1].start]:
            if node.name in ("bool", "item") and inside.isdisjoint(node.stack) and _may_skip(node):
                raise CannotSplit("may skip a block", node)


def _may_skip(node: TracedCall) -> bool:
    """LayerDrop tests a random number against its rate, which is usually 0."""
    test = node.inputs[0].producer
    return not (test and test.name == "lt" and test.args[1:] == (0,))

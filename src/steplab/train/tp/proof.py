"""Runs the model again with one rank's shapes, and holds each call against the recorded one.

A model's code may name a whole size where a rank has only a part, or compute something from a
shape that is now smaller. A size that is off by the number of ranks gets an edit. Any other
difference means that the code does not do the same on parts.
"""

import traceback
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from steplab.train.tp.edits import applies, attention_arguments, call_key, edited
from steplab.train.tp.graph import (
    ENTER,
    WRITTEN,
    CannotSplit,
    Key,
    ModuleRun,
    PassGraph,
    TracedCall,
    TracedTensor,
    flatten,
    refill,
)
from steplab.train.tp.layers import SplittableModules
from steplab.train.tp.plan import CallEdit, CallEdits, EditTable
from steplab.train.tp.positions import BlockSpan
from steplab.train.tp.recording import PassFollower, is_node, leaf_result, tensors_of
from steplab.train.tp.rules import is_random
from steplab.train.tp.rules.arithmetic import ATTENTION
from steplab.train.tp.splits import Spread
from steplab.train.tp.trial import ShapePass, stand_in

_PLAIN = (bool, int, float, complex, str, type(None))


@dataclass
class _SeenCall:
    node: TracedCall
    key: tuple[Any, ...]
    edits: CallEdits
    shapes: list[Any]
    checkpointed_by: tuple[ModuleRun, ...]
    """The modules whose own code checkpoints it. A recomputation runs outside their tables."""


class SplitRehearsal(PassFollower):
    def __init__(
        self,
        trial: ShapePass,
        modules: SplittableModules,
        graph: PassGraph,
        regions: Spread,
        spans: Sequence[BlockSpan],
        ranks: int,
    ) -> None:
        super().__init__(trial, modules)
        self._graph, self._regions, self._ranks = graph, regions, ranks
        self._positions = Spread()
        for span in spans:
            self._positions.splits |= span.spread.splits
            self._positions.calls |= {k: v for k, v in span.spread.calls.items() if v.outputs}
        self._resized = {
            node for span in spans for node in (span.entry, *span.gathers, *span.joins)
        }
        self._last_blocks = {span.blocks[-1] for span in spans}
        self._whole_runs = {run for span in spans for run in span.whole_runs}
        self._nodes = [node for node in graph.nodes if node.name != WRITTEN]
        self._done, self._runs = 0, iter(graph.runs)
        self._stack: list[ModuleRun] = []
        self._seen: list[_SeenCall] = []
        self._trains = torch.is_grad_enabled()
        self._run_again: list[TracedCall] = []
        """The calls on whole tensors that need an edit inside an autograd function."""

    def edit_tables(self) -> dict[str, EditTable]:
        """The edits of each module that needs any. Raises CannotSplit where the passes differ."""
        try:
            self.follow()
        except CannotSplit:
            raise
        except Exception as error:
            reason = f"raises {type(error).__name__} on one rank's part"
            raise CannotSplit(reason, self._nodes[self._done - 1]) from error
        if self._run_again:
            reason = "needs a whole size, and the backward pass may run its module in another way"
            raise CannotSplit(reason, self._run_again[-1])
        return _tables(self._seen, self._ranks)

    def _next(self, name: str) -> TracedCall:
        node = self._nodes[min(self._done, len(self._nodes) - 1)]
        self._done += 1
        if (node.target or node.name) != name:
            raise CannotSplit(f"becomes {name} on one rank's part", node)
        return node

    def _local(self, size: int, value: TracedTensor) -> int:
        if value in self._regions.splits:
            return size // self._ranks
        # One position fewer is a length that no edit can be mistaken for.
        return size - size // self._positions.splits[value].parts

    def _shape(self, value: TracedTensor) -> tuple[int, ...]:
        split = self._regions.splits.get(value) or self._positions.splits.get(value)
        dim = split.dim if split else None
        return tuple(self._local(n, value) if d == dim else n for d, n in enumerate(value.shape))

    def on_result(self, result: Any) -> None:
        self._next(self._nodes[-1].name)

    def on_enter(self, name: str) -> None:
        if (run := next(self._runs, None)) is None or run.name != name:
            raise CannotSplit(f"leads to {name} on one rank's part", self._nodes[self._done - 1])
        self._stack.append(run)

    def on_argument(self, tensor: Tensor, keys: tuple[Key, ...]) -> Tensor:
        if (node := self._next(ENTER)) in self._resized:
            return stand_in(self._shape(node.outputs[0]), tensor.dtype)
        return tensor.view_as(tensor)

    def on_exit(self, result: Any) -> Any:
        if (run := self._stack.pop()) not in self._last_blocks and run not in self._whole_runs:
            return result
        pairs: Any = [(None, result)] if None in run.outputs else enumerate(result)
        items: dict[int | None, Any] = dict(pairs)
        for key, value in run.outputs.items():
            if value in self._positions.splits:
                shape = value.shape if run in self._last_blocks else self._shape(value)
                items[key] = stand_in(shape, items[key].dtype)
        return items[None] if None in items else type(result)(items.values())

    def on_leaf(self, name: str, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        node, result = self._next(name), leaf_result(self, name, forward, args, kwargs)
        self._require_shapes(node, tensors_of((args, kwargs))[:1], node.inputs[:1])
        output = stand_in(self._shape(node.outputs[0]), tensors_of(result)[0].dtype)
        return output if isinstance(result, Tensor) else (output, *result[1:])

    def on_call(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        node = self._nodes[min(self._done, len(self._nodes) - 1)]
        # Only its result says whether a call such as `type` is in the graph.
        if name != node.name or (name == "type" and len(args) + len(kwargs) == 1):
            if is_node(name, result := func(*args, **kwargs)):
                self._next(name)
            return result
        self._next(name)
        recorded = node.args, node.kwargs
        if name == ATTENTION:
            args, kwargs = attention_arguments(*args, **kwargs)
            recorded = attention_arguments(*node.args, **node.kwargs)
        leaves = flatten((args, kwargs))
        edits = self._edits(node, leaves, flatten(recorded))
        shapes = [leaf.shape if isinstance(leaf, Tensor) else None for leaf in leaves]
        around = _modules_around_checkpoint(node) if edits else ()
        self._seen.append(_SeenCall(node, call_key(name, leaves), edits, shapes, around))
        if edits:
            args, kwargs = refill((args, kwargs), iter(edited(name, leaves, edits, 0, self._ranks)))
        result = func(*args, **kwargs)
        self._require_shapes(node, tensors_of(result), node.outputs)
        return result

    def _require_shapes(
        self, node: TracedCall, tensors: list[Tensor], values: list[TracedTensor]
    ) -> None:
        scattered_later = [run.outputs.values() for run in node.stack if run in self._whole_runs]
        shapes = [
            x.shape if any(x in v for v in scattered_later) else self._shape(x) for x in values
        ]
        if tensors and [tuple(each.shape) for each in tensors] != shapes:
            raise CannotSplit("gives another shape on one rank's part", node)

    def _edits(self, node: TracedCall, leaves: list[Any], recorded: list[Any]) -> CallEdits:
        if len(leaves) != len(recorded):
            raise CannotSplit("gets other arguments on one rank's part", node)
        call = self._regions.calls.get(node) or self._positions.calls.get(node)
        edits = []
        for leaf, (given, whole) in enumerate(zip(leaves, recorded, strict=True)):
            is_scaled = call is not None and leaf in call.scaled
            wanted = self._local(whole, node.outputs[0]) if is_scaled else whole
            if not isinstance(wanted, _PLAIN) or repr(given) == repr(wanted):
                continue
            if node in self._positions.calls or type(given) is not int:
                raise CannotSplit("gets a number that depends on the split", node)
            if is_scaled and given == whole:
                edits.append(CallEdit("divide", leaf))
            elif given * self._ranks == wanted:
                edits.append(CallEdit("multiply", leaf))
                if call is None and self._trains and not torch.is_grad_enabled():
                    self._run_again.append(node)
            else:
                raise CannotSplit("gets a number that depends on the split", node)
        if node in self._regions.calls:
            edits += self._takes(node, recorded)
        return (*edits, CallEdit("own_rng")) if call and is_random(node) else tuple(edits)

    def _takes(self, node: TracedCall, recorded: list[Any]) -> list[CallEdit]:
        splits, sliced = self._regions.splits, self._regions.calls[node].sliced
        values = {leaf: x for leaf, x in enumerate(recorded) if isinstance(x, TracedTensor)}
        takes = []
        for leaf, value in values.items():
            if split := sliced.get(value):
                partner = next((at, splits[x].dim) for at, x in values.items() if x in splits)
                has_size = len(split.sections) > 1 or node.name == ATTENTION
                takes.append(
                    CallEdit("take", leaf, split.dim, split.sections[0] * has_size, partner)
                )
        return takes


def _modules_around_checkpoint(node: TracedCall) -> tuple[ModuleRun, ...]:
    """If the call runs in `torch.utils.checkpoint`, the modules that were entered before that."""
    depth = len(node.stack)
    for frame, _ in traceback.walk_stack(None):
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            return node.stack[: max(0, depth)]
        depth -= frame.f_code is nn.Module.__call__.__code__
    return ()


def _tables(seen: list[_SeenCall], ranks: int) -> dict[str, EditTable]:
    """A module's table covers the modules that it calls, so those get none of their own."""
    for call in seen:
        if call.edits and not call.node.stack:
            raise CannotSplit("needs a change outside of any module", call.node)
    scopes = {call.node.module for call in seen if call.edits}
    inner = {
        run.name
        for call in seen
        for run in [run for run in call.node.stack if run.name in scopes][1:]
    }
    calls: dict[str, dict[Any, dict[ModuleRun, list[_SeenCall]]]] = defaultdict(dict)
    for call in seen:
        scope = next((run for run in call.node.stack if run.name in scopes - inner), None)
        if scope in call.checkpointed_by:
            raise CannotSplit("needs a change inside the model's own checkpoint", call.node)
        if scope:
            calls[scope.name].setdefault(call.key, {}).setdefault(scope, []).append(call)
        elif call.edits:
            raise CannotSplit("needs a change in a module that several others call", call.node)
    return {
        name: {key: turns for key, runs in by_key.items() if any(turns := _turns(runs, ranks))}
        for name, by_key in calls.items()
    }


def _turns(runs: dict[ModuleRun, list[_SeenCall]], ranks: int) -> tuple[CallEdits, ...]:
    """One entry that is right for all calls of a kind, or else one for each in turn."""
    every = [call for calls in runs.values() for call in calls]
    most = max((call.edits for call in every), key=len)
    by_shape = every[0].node.name != ATTENTION
    if all(
        call.edits == most
        or (by_shape and call.edits == tuple(e for e in most if applies(e, call.shapes, ranks)))
        for call in every
    ):
        return (most,)
    orders = {tuple(call.edits for call in calls) for calls in runs.values()}
    if len(orders) > 1:
        node = next(call.node for call in every if call.edits)
        raise CannotSplit("needs other changes each time that its module runs", node)
    return orders.pop()

"""torch.compile on split positions.

Dynamo traces the model as if nothing were split. Its graph is then run on split tensors while the
real backend traces it, so that the backend compiles this rank's operators and collectives. Between
two graphs, Dynamo would meet a split tensor, so a function with a graph break runs eagerly.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from steplab.train.batches import map_tensors
from steplab.train.parallel.positions import torch_private
from steplab.train.parallel.positions.entries import mark_entry
from steplab.train.parallel.positions.ranks import ContextRanks
from steplab.train.parallel.positions.split import PositionSplit
from steplab.train.parallel.positions.split_tensor import (
    Splits,
    SplitTensor,
    local_of,
    marked,
    split_whole,
    splits_of,
)

_STANDS_FOR = "steplab_stands_for"


class CompiledOnParts:
    """`torch.compile(function, **arguments)`, for a function that takes or makes split tensors."""

    def __init__(self, function: Callable[..., Any], arguments: dict[str, Any]) -> None:
        def backend(graph: fx.GraphModule, _: Any) -> Callable[..., Any]:
            return _CompiledGraph(graph, arguments).run

        self._function, self._notes = function, ContextRanks.latest().notes
        self._compiled: Any = torch.compile(
            function, backend=backend, fullgraph=True, dynamic=False
        )

    def __call__(self, *args: Any) -> Any:
        if self._compiled is not None:
            try:
                return self._on_stand_ins(args)
            except Exception as error:
                if not torch_private.is_tracing_failure(error):
                    raise
                self._compiled = None
                self._note(error)
        return self._function(*args)

    def _on_stand_ins(self, args: tuple[Any, ...]) -> Any:
        """Dynamo gets a plain tensor of the whole shape for each split one, and never reads it."""
        made: dict[Tensor, Tensor] = {}

        def stand_in(tensor: Tensor) -> Tensor:
            if isinstance(tensor, SplitTensor) and tensor not in made:
                made[tensor] = tensor.new_empty(tensor.shape, requires_grad=tensor.requires_grad)
                setattr(made[tensor], _STANDS_FOR, tensor)
            return made.get(tensor, tensor)

        try:
            with torch_private.graphs_unsplit_by_ddp():
                return map_tensors(_real, self._compiled(*map_tensors(stand_in, args)))
        finally:
            for each in made.values():  # so that code which has kept one fails when it uses it
                delattr(each, _STANDS_FOR)
                each.data = each.new_empty(0)

    def _note(self, error: Exception) -> None:
        note = (
            "with cp, a function is compiled only if it is one graph whose calls cp can split, so "
            f"some or all of this step runs eagerly: {_reason(error)}"
        )
        if note not in self._notes:
            self._notes.append(note)


def _reason(error: BaseException) -> str:
    _, found, refusal = str(error).partition("cp cannot split the positions through ")
    if found:
        return f"cp cannot compile {refusal.partition(' in ')[0]}"
    title = str(error).strip().partition("\n")[0][:120]
    if "disable" in title:
        return "the code around sharded blocks, or around other parts that Dynamo does not trace"
    return title


def _real(tensor: Any) -> Any:
    return getattr(tensor, _STANDS_FOR, tensor)


class _CompiledGraph:
    """Compiles a graph at its first call, when it is known which inputs are split."""

    def __init__(self, graph: fx.GraphModule, arguments: dict[str, Any]) -> None:
        self._graph, self._arguments = graph, arguments
        self._known: dict[Any, tuple[Callable[..., Any], Splits]] = {}

    def run(self, *given: Any) -> Any:
        inputs = list(map(_real, given))
        key = tuple(splits := splits_of(inputs))
        if key not in self._known:
            function, outputs = _on_parts(self._graph, splits)
            self._known[key] = torch_private.compile_as_one_call(function, self._arguments), outputs
        compiled, outputs = self._known[key]
        return marked(compiled(*map(local_of, inputs)), outputs)


def _on_parts(graph: fx.GraphModule, inputs: Splits) -> tuple[Callable[..., Any], Splits]:
    """The graph as a function of parts, and a list that it fills with its outputs' splits."""
    outputs: Splits = []

    def on_parts(*parts: Any) -> tuple[Any, ...]:
        results = _SplitInterpreter(graph).run(*marked(parts, inputs))
        outputs[:] = splits_of(results)
        return tuple(map(local_of, results))

    return on_parts, outputs


class _SplitInterpreter(fx.Interpreter):
    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is mark_entry:
            tensor, dim, key = args
            if isinstance(tensor, SplitTensor):
                return tensor
            ranks = ContextRanks.with_key(key)
            return split_whole(tensor, PositionSplit.even(ranks, dim, tensor.shape[dim]))
        if torch_private.is_traced_checkpoint(target):
            body, *inputs = args
            function, outputs = _on_parts(body, splits_of(inputs))
            local = _graph_of(function, len(inputs))
            local.meta.update(body.meta)  # which holds a selective checkpoint's policy
            return tuple(marked(target(local, *map(local_of, inputs), **kwargs), outputs))
        return super().call_function(target, args, kwargs)


def _graph_of(function: Callable[..., Any], inputs: int) -> fx.GraphModule:
    graph = fx.Graph()
    given = tuple(graph.placeholder(f"input_{index}") for index in range(inputs))
    graph.output(graph.call_function(function, given))
    return fx.GraphModule({}, graph)

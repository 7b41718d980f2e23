"""Runs `loss(model, batch)` once on real tensors, and records every torch call that it makes.

Dynamo and `torch.export` stop at a branch on a tensor, and `torch.export` drops a custom backward.
This tracer runs any Python, and takes about as long as a few forward passes. In return, it must
itself notice everything that could make the next pass differ, and report that as a graph break.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction
from torch.overrides import TorchFunctionMode

from steplab.train.batches import map_tensors, tensors_in
from steplab.train.pipeline import calls, hooks, torch_private
from steplab.train.pipeline.graph import (
    Call,
    CapturedGraph,
    Guard,
    Node,
    Origin,
    SourceLocation,
    UncutRange,
    Value,
    leaves,
    map_arguments,
)
from steplab.train.pipeline.graph_breaks import GraphBreaks
from steplab.train.pipeline.recorder import EagerRegion, GraphRecorder
from steplab.train.pipeline.variables import NamesInSource
from steplab.train.pipeline.weights import Weights
from steplab.train.torch_private import version

_MAX_TAIL_FRACTION = 0.25


class Tracer(TorchFunctionMode):
    def __init__(self, weights: Weights, breaks: GraphBreaks) -> None:
        super().__init__()
        self._weights, self._breaks = weights, breaks
        self._recorder = GraphRecorder(weights, self._rule_out)
        self._graph = self._recorder.graph
        self._names = {module: name for name, module in weights.model.named_modules()}
        self._kernels = hooks.KernelWatcher(self._graph_break)
        self._watch = hooks.effect_watcher(self._graph_break)
        self._calls: list[Call] = []
        self._counts: Counter[str] = Counter()
        self._region: EagerRegion | None = None
        self._regions: list[EagerRegion] = []
        self._used: set[Value] = set()
        self._in_own_code = False
        self.assigned: dict[tuple[nn.Module, str], bool] = {}
        """The module attributes that the pass sets, and whether it sets each to a tensor."""
        self.set_inside: set[tuple[str, str]] = set()
        """Pairs of an eager module and an attribute that it sets to a non-tensor value."""
        self.names_used = NamesInSource(self._location, self._inside)

    def trace(
        self, loss: Callable[[Any, Any], Any], batch: Any, drop_activations: bool
    ) -> CapturedGraph:
        """`drop_activations` saves memory: the recorded pass never runs backward."""
        batch = calls.fresh_batch(batch)
        for place, tensor in enumerate(tensors_in(batch)):
            self._recorder.add_value(tensor, Origin.BATCH, batch_index=place)
        self._graph.grad_enabled, self._graph.autocast = self._modes()
        self._numpy_rng = calls.numpy_rng_position()
        with ExitStack() as stack:
            if drop_activations:
                stack.enter_context(_dropping_activations(self._note_saved))
            stack.enter_context(hooks.intercept_calls(self._call))
            stack.enter_context(hooks.intercept_setattr(self._assigning))
            stack.enter_context(nn.modules.module.register_module_forward_hook(self._returned))
            stack.enter_context(self._kernels)
            stack.enter_context(self)
            stack.callback(sys.setprofile, sys.getprofile())
            stack.callback(sys.settrace, sys.gettrace())
            sys.setprofile(self._watch)
            sys.settrace(self.names_used.trace)
            result = _run_loss(loss, self._weights.model, batch)
            with self._untraced():
                self._before_call()
        self._refuse_changed_weights(saw_all_saves=drop_activations)
        return self._finish(result)

    def _note_saved(self, tensor: Tensor) -> Any:
        with self._untraced():
            return self._recorder.weight_changes.note_saved(tensor)

    def _refuse_changed_weights(self, saw_all_saves: bool) -> None:
        # A checkpoint installs saved-tensor hooks of its own, which hide what is saved from ours.
        hidden = not saw_all_saves or torch_private.mentions_checkpoint(self.names_used.first)
        weights, trains = self._weights, self._graph.grad_enabled
        names = weights.parameters if hidden and trains else ()
        self._recorder.weight_changes.refuse_if_needed(
            [name for name in names if weights[name].requires_grad]
        )

    def _note_weight_changes(self, tensors: list[Tensor]) -> None:
        changes = self._recorder.weight_changes
        for name in filter(None, map(changes.name_of, tensors)):
            changes.note_change(name, self._location().line)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `from_numpy` appears here only while a dispatch mode is active. The tail's replay has
        # none, so recording this call would put the replay out of step.
        if self._in_own_code or func is hooks.aten.lift_fresh.default:
            return func(*args, **(kwargs or {}))
        with self._untraced():
            return self._operator(func, args, kwargs or {})

    @contextmanager
    def _untraced(self) -> Iterator[None]:
        """Suspends tracing while the tracer does its own work."""
        before = self._in_own_code, self._kernels.inside, sys.getprofile(), sys.gettrace()
        sys.setprofile(None)
        sys.settrace(None)
        self._in_own_code = self._kernels.inside = True
        try:
            yield
        finally:
            self._in_own_code, self._kernels.inside, profiler, tracer = before
            sys.settrace(tracer)
            sys.setprofile(profiler)

    def _operator(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name, given = calls.name_of(func), leaves((args, kwargs), Tensor)
        if not given and name in calls.CALLS_WITHOUT_TENSORS:
            return func(*args, **kwargs)
        self._before_call()
        if given and calls.is_metadata_query(name, args, kwargs):
            return self._query_metadata(name, func, args, kwargs)
        region = self._region
        values = [self._recorder.value(tensor, region) for tensor in given]
        node = None if region else self._node("op", name, func, (args, kwargs))
        # autograd.grad needs the weights themselves. Gradients reach them through the copies.
        as_given = name in calls.DIFFERENTIATES
        # A change of requires_grad must apply to the weight, not to its copy.
        weight = values[0].state if values and values[0] else None
        freezes = name in calls.FREEZES and weight in self._weights.parameters
        trained = freezes and given[0].requires_grad
        copies = {
            id(t): t if as_given or freezes else self._recorder.copy_for_call(t) for t in given
        }
        ran_on = [copies[id(tensor)] for tensor in given]
        versions = [_version(tensor) for tensor in ran_on]
        self._kernels.reset()
        copied_args, copied_kwargs = map_arguments(
            lambda leaf: copies.get(id(leaf), leaf), (args, kwargs)
        )
        if name == "the assignment to data":  # after which the tensor has another storage
            self._note_weight_changes(ran_on[:1])
        result = func(*copied_args, **copied_kwargs)
        written = [t for t, old in zip(ran_on, versions, strict=True) if old != _version(t)]
        self._note_weight_changes(written)
        originals = {id(copy): tensor for tensor, copy in zip(given, ran_on, strict=True)}
        result = map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)
        if as_given:
            result = map_tensors(lambda tensor: tensor.to(self._weights.device), result)
        changed = [
            old != _version(t) or name in calls.AUTOGRAD_FLAG_CALLS
            for t, old in zip(ran_on, versions, strict=True)
        ]
        writes = [value for value, wrote in zip(values, changed, strict=True) if value and wrote]
        if node is not None:
            if freezes and given[0].requires_grad != trained:
                self._breaks.report(node.location, f"the freezing or unfreezing of {weight}")
            node.writes = writes
            self._record(node, given, ran_on, result)
        elif region is not None:
            self._touch(region, name, [value for value in values if value], writes)
            self._recorder.mark_internal(tensors_in(result), region)
        return result

    def _query_metadata(self, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Answers a query such as `shape` or `device` as it will be answered in the stage."""
        value = self._recorder.lookup(args[0]) if args else None
        if value and value.state and name in calls.PLACEMENT_QUERIES:
            args = (self._weights.empty_like(value.state), *args[1:])
        answer = func(*args, **kwargs)
        if self._region is None:
            self._recorder.add_skippable_call(func, [], answer)
        return answer

    def _record(self, node: Node, given: list[Tensor], ran_on: list[Tensor], result: Any) -> None:
        reads = calls.reads_into_python(node.name, given, result)
        if reads and self._can_guard(node, result):
            if any(value.origin > Origin.NOTHING for value in node.inputs):
                self._graph.guards.append(Guard(node, result, len(self._graph.nodes)))
            self._recorder.add_skippable_call(node.target, [], result)
            return
        if what := calls.graph_break_in(node, reads, self._kernels):
            self._breaks.report(node.location, what)
        if node.name in calls.DIFFERENTIATES:
            first = min(map(self._first_seen, node.inputs))
            self._graph.spans.append(
                UncutRange(
                    first, len(self._graph.nodes), "autograd.grad differentiates across that point"
                )
            )
        self._used.update(node.inputs)
        self._recorder.add(node, given, ran_on, result, self._kernels.random)

    def _first_seen(self, value: Value) -> int:
        uses = (at for at, node in enumerate(self._graph.nodes) if value in node.inputs)
        return next(uses, 0) if value.producer is None else value.producer

    def _can_guard(self, node: Node, answer: Any) -> bool:
        """Whether to guard on a value that Python reads, instead of breaking the graph.

        Every rank can compute it before the step, if it depends on no weight and no random number.
        """
        origin = max(value.origin for value in node.inputs)
        if origin == Origin.ANYTHING or not calls.is_plain(answer) or node.name not in calls.READS:
            return False
        if origin < Origin.BATCH:
            return True
        if self._breaks.fits_in_module(node.location):
            return False
        # Each new value needs a new graph, which is slow. Near the model's end, a tail is cheaper.
        used = self._weights.size(value.state for value in self._used if value.state)
        return used < (1 - _MAX_TAIL_FRACTION) * self._breaks.total

    def _call(self, target: Any, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """Intercepts a call of a module or an autograd function."""
        name = self._names.get(target)
        if self._in_own_code or self._region or (name is None and isinstance(target, nn.Module)):
            return run(*args, **kwargs)
        if torch_private.is_checkpoint_helper(target):
            with self._untraced():
                return run(*args, **kwargs)
        if name is None:
            return self._eager(target, None, run, args, kwargs)
        self._counts[name] += 1
        self._calls.append((name, self._counts[name]))
        try:
            if name in self._breaks.eager_modules:
                return self._eager(target, name, run, args, kwargs)
            if torch_private.hook_counts(target)[0]:
                self._graph_break("a module's hook")
            lengths = calls.container_lengths(target)
            result = run(*args, **kwargs)
            if lengths != calls.container_lengths(target):
                self._graph_break("a change to one of the module's lists, dicts or sets")
            return result
        finally:
            self._calls.pop()

    def _eager(
        self, target: Any, module: str | None, run: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        """Runs an eager module or an autograd function, and records it as a single node."""
        with self._untraced():
            self._before_call()
            in_tail = self._region is not None
            if not in_tail:
                node = self._node("eager", module or target.__name__, target, (args, kwargs))
                self._region = region = EagerRegion(node, module)
                given = leaves((args, kwargs), Tensor)
        if in_tail:
            return run(*args, **kwargs)
        try:
            if module is None:  # an autograd function gets its weights as arguments
                with self._untraced():
                    args, kwargs = map_arguments(self._recorder.copy_for_call, (args, kwargs))
            result = run(*args, **kwargs)
        finally:
            self._region = None
        with self._untraced():
            return self._close(region, given, (args, kwargs), result)

    def _close(self, region: EagerRegion, given: list[Tensor], arguments: Any, result: Any) -> Any:
        """Records the node of an eager region that has just returned."""
        node = region.node
        inner = [self._recorder.value(tensor, region) for tensor in tensors_in(result)]
        outside = {value for value in (*region.touched, *inner) if value and not value.state} - set(
            node.inputs
        )
        passable = calls.can_replay_call(
            arguments, len(given), result, for_module=region.module is not None
        )
        if not passable or any(value.constant is None for value in outside):
            self._rule_out(region)
        if torch_private.is_backward_hook_function(node.target):
            self._breaks.report(node.location, "a module's hook")
        else:  # return new tensor objects: an input that was passed through may not be next time
            result = map_tensors(lambda tensor: tensor.view_as(tensor), result, fresh=True)
        own = [self._recorder.lookup(t) for t in calls.state_in(node.target, arguments)]
        node.inputs += [v for v in dict.fromkeys([*region.touched, *inner, *own]) if v and v.state]
        node.rest = calls.describe_non_tensors(result)
        self._used.update(node.inputs)
        self._recorder.add(node, given, leaves(arguments, Tensor), result, random=True)
        self._regions.append(region)
        self._numpy_rng = calls.numpy_rng_position()
        return result

    def _touch(
        self, region: EagerRegion, name: str, values: list[Value], writes: list[Value]
    ) -> None:
        """Notes the tensors that a call inside an eager region reads and writes."""
        region.touched |= dict.fromkeys(values)
        region.node.writes += writes
        for value in values if name == "register_hook" else ():
            if value.producer is not None:
                why = "a tensor's hook needs the gradient of all its uses"
                self._graph.spans.append(UncutRange(value.producer, len(self._graph.nodes), why))
        if name in calls.DIFFERENTIATES and region.node.kind == "tail":
            why = f"autograd.grad after {region.node.rest} needs the whole pass"
            self._graph.spans.append(UncutRange(0, len(self._graph.nodes), why))

    def _before_call(self) -> None:
        """Runs before each torch call outside an eager region. Starts the tail when it is due."""
        if self._region is not None:
            return
        if (position := calls.numpy_rng_position()) != self._numpy_rng:
            self._numpy_rng = position
            self._graph_break("numpy's random numbers", even_if_ours=True)
        tail = self._breaks.tail
        if tail and tail[0] == len(self._graph.calls_before_tail):
            node = Node("tail", "tail", None, self._location(), rest=tail[1])
            node.grad_enabled, node.autocast = self._graph.grad_enabled, self._graph.autocast
            node.inputs = [v for v in self._recorder.alive() if not v.state and v.constant is None]
            self._region = EagerRegion(node, None)

    def _node(self, kind: str, name: str, target: Any, arguments: Any) -> Node:
        template = self._recorder.template(arguments)
        node = Node(kind, name, target, self._location(), template, leaves(template, Value))
        node.grad_enabled, node.autocast = self._modes()
        self._find_hidden_functions(leaves(arguments, Tensor))
        if any(v.constant is not None and v.constant.grad_fn for v in node.inputs):
            self._breaks.report(node.location, "a tensor whose computation was not recorded")
        return node

    def _find_hidden_functions(self, tensors: list[Tensor]) -> None:
        """Finds autograd functions that were called without being intercepted.

        The sign is a tensor that was created with gradients off, but now has a custom `grad_fn`.
        """
        nodes = self._graph.nodes
        for tensor in tensors:
            value, step = self._recorder.lookup(tensor), tensor.grad_fn
            made = value.producer if value else None
            if made is not None and isinstance(step, BackwardCFunction):
                while made and not nodes[made].grad_enabled and not nodes[made - 1].grad_enabled:
                    made -= 1
                if not nodes[made].grad_enabled:
                    self._breaks.report(nodes[made].location, "an autograd function")

    def _modes(self) -> tuple[bool, torch.dtype | None]:
        kind = self._weights.device.type
        autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        return torch.is_grad_enabled(), autocast

    def _inside(self) -> tuple[bool, str | None]:
        return (True, self._region.module) if self._region else (False, None)

    def _location(self) -> SourceLocation:
        frame = next(hooks.user_frames(), None)
        line = f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "the loss"
        return SourceLocation(len(self._graph.calls_before_tail), tuple(self._calls), line)

    def _graph_break(self, what: str, even_if_ours: bool = False) -> None:
        if self._region is None and (even_if_ours or not self._in_own_code):
            self._breaks.report(self._location(), what)

    def _returned(self, module: nn.Module, args: Any, result: Any) -> None:
        if torch_private.hook_counts(module)[1]:
            self._graph_break("a module's hook")

    def _assigning(self, module: nn.Module, name: str, value: Any) -> None:
        old = getattr(module, name, None)
        if module not in self._names or old is value:
            return
        self.assigned[module, name] = isinstance(value, Tensor)
        replaced = self._recorder.lookup(old)
        if replaced and replaced.producer is None:
            self._graph.changed.add(replaced.storage_id)
        # A tensor that is only stored for the loss, such as a router's, is already in the graph.
        only_stored = isinstance(value, Tensor) and not (replaced and replaced.producer is None)
        unchanged = calls.is_plain((old, value)) and old == value
        if self._region is not None:
            self._region.keeps_state = True
            if self._region.module and not isinstance(value, Tensor):
                self.set_inside.add((self._region.module, name))
        elif not only_stored and not unchanged:
            self._graph_break(f"the assignment to {name}")

    def _rule_out(self, region: EagerRegion) -> None:
        if region.module is not None:
            self._breaks.rule_out(region.module)
        else:
            self._breaks.report(
                region.node.location,
                f"{region.node.name}, which uses values that the recording cannot follow,",
            )

    def _finish(self, result: Any) -> CapturedGraph:
        graph, tail = self._graph, self._region
        if tail is None:
            self._find_hidden_functions(leaves(result, Tensor))
            graph.result = self._recorder.template(result)
        else:
            # A branch that this pass did not take may need any weight that is otherwise unused.
            tail.node.inputs += [
                value
                for name, value in self._recorder.state.items()
                if value in tail.touched
                or (value not in self._used and name not in self._weights.not_on_last)
            ]
            tail.node.inputs += [value for value in tail.touched if value.constant is not None]
            graph.changed |= {value.storage_id for value in tail.node.writes}
            graph.nodes.append(tail.node)
        for name in {region.module for region in self._regions if region.keeps_state}:
            own = [
                i
                for i, node in enumerate(graph.nodes)
                if node.kind == "eager" and node.name == name
            ]
            graph.spans += (
                [UncutRange(own[0], own[-1], f"{name} keeps state between its calls")]
                if own
                else []
            )
        graph.spans += _generator_spans(graph)
        return self._recorder.finish(result)


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version(tensor)


def _generator_spans(graph: CapturedGraph) -> list[UncutRange]:
    """Keeps each generator's uses in one stage. Two copies would draw the same numbers."""
    uses: dict[int, list[int]] = {}
    for position, node in enumerate(graph.nodes):
        for generator in leaves(node.arguments, torch.Generator):
            uses.setdefault(torch_private.generator_id(generator), []).append(position)
    return [
        UncutRange(at[0], at[-1], "a torch.Generator is used both before and after that point")
        for at in uses.values()
    ]


def _dropping_activations(note_saved: Callable[[Tensor], Any]) -> AbstractContextManager[Any]:
    """Makes autograd save only shapes, so a pass needs little memory. Backward would see zeros."""

    def pack(tensor: torch.Tensor) -> Any:
        plain = tensor.is_floating_point() and tensor.layout == torch.strided and tensor.ndim > 1
        kept = torch.empty_like(tensor, device="meta") if plain else tensor.detach()
        return kept, tensor.device if plain else None, note_saved(tensor)

    def unpack(packed: Any) -> torch.Tensor:
        kept, device, _ = packed
        return kept if device is None else torch.zeros_like(kept, device=device)

    return torch.autograd.graph.saved_tensors_hooks(pack, unpack)


def _run_loss(loss: Callable[[Any, Any], Any], model: nn.Module, batch: Any) -> Any:
    """`hooks.user_frames` looks for this function's name, to tell where the user's frames end."""
    return loss(model, batch)

"""Records forward passes until one meets no new graph break and a second pass matches it."""

import hashlib
import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import Any, NoReturn

import numpy as np
import torch

from steplab.core.errors import Unsupported
from steplab.train.pipeline import torch_private
from steplab.train.pipeline.graph import CapturedGraph, Node, SourceLocation, Value, map_arguments
from steplab.train.pipeline.obstacles import CaptureObstacles
from steplab.train.pipeline.settings import CapturedConstants
from steplab.train.pipeline.tracer import Tracer
from steplab.train.pipeline.undo import undone
from steplab.train.pipeline.weights import Weights

_MOST_PASSES = 30
_MOST_HASHED = 100_000
_DEVICE_INDEX = re.compile(r"\b(cpu|cuda)(:|', index=)\d+")


@dataclass(frozen=True)
class CaptureTarget:
    """The model and the loss function to record."""

    weights: Weights
    loss: Callable[[Any, Any], Any]
    surround: Callable[[], AbstractContextManager[Any]]
    whole: set[str]
    """Modules to run eagerly from the first pass on."""
    leaky: frozenset[str] = frozenset()
    """Modules that cannot be eager modules. It may take two batches to find that out."""


def capture(
    subject: CaptureTarget, batches: Sequence[Any]
) -> tuple[CapturedGraph, CapturedConstants]:
    """Returns the graph of the first batch, and the Python values that it treats as constants.

    The pass that verifies the graph uses the last batch. The model and the random generators are
    left as they were.
    """
    torch_private.refresh_rnns(subject.weights.model)  # or only the first pass would do it
    obstacles = CaptureObstacles(subject.weights.model, subject.whole, subject.leaky)
    with torch.compiler.set_stance("force_eager"):
        for _ in range(_MOST_PASSES):
            obstacles.begin_pass()
            with undone(subject.weights, subject.loss):
                found = _attempt(subject, batches, obstacles)
            if found:
                graph, tracer = found
                graph.notes, graph.leaky = _notes(obstacles, tracer), frozenset(obstacles.leaky)
                return graph, CapturedConstants(
                    subject.weights.model, subject.loss, tracer, obstacles
                )
    raise Unsupported(
        "the model makes different torch calls in every forward pass, so it cannot be split into "
        "stages; try dp"
    )


def _attempt(
    subject: CaptureTarget, batches: Sequence[Any], obstacles: CaptureObstacles
) -> tuple[CapturedGraph, Tracer] | None:
    """Records two passes. Returns None if they found a new graph break, and must be repeated."""
    graph, tracer = _trace(subject, batches[0], obstacles)
    if not obstacles.stale:
        _check_guards(graph, obstacles)
    if obstacles.stale:
        return None
    settings = CapturedConstants(subject.weights.model, subject.loss, tracer, obstacles)
    everything = CapturedConstants(
        subject.weights.model, subject.loss, tracer, obstacles, as_written=True
    )
    # The second pass starts from the state that the first left, so a counter or a cache shows up.
    second, _ = _trace(subject, batches[-1], obstacles)
    if obstacles.stale:
        return None
    if [guard.answer for guard in graph.guards] != [guard.answer for guard in second.guards]:
        return _attempt(subject, batches[:1], obstacles) if len(batches) > 1 else _unsteady(graph)
    _compare(graph, second, obstacles)
    if not obstacles.stale:
        _check_constants(graph, second, obstacles)
    for name, site in settings.changed_variables():
        obstacles.report(site, f"the variable {name}, which the pass changes,")
    if not obstacles.stale:
        _check_whole_modules(
            tracer, {name for name, _ in everything.changed_variables()}, obstacles
        )
    return None if obstacles.stale else (graph, tracer)


def _check_guards(graph: CapturedGraph, obstacles: CaptureObstacles) -> None:
    """Guards are evaluated before the step, so none may read a tensor that the pass changes."""
    reached = (value for node in graph.nodes if node.kind == "whole" for value in node.inputs)
    changing = graph.changed | {value.memory for value in reached if value.state}
    for guard in graph.guards:
        if any(value.memory in changing for value in graph.sources(guard)):
            obstacles.report(guard.node.site, "a branch on a tensor")


def _check_constants(
    first: CapturedGraph, second: CapturedGraph, obstacles: CaptureObstacles
) -> None:
    """Finds tensors that look like constants, but that each pass creates and then modifies.

    The tracer does not see `torch.from_numpy`, for example. Replaying an in-place call on such a
    tensor would carry its result over to the next pass.
    """
    lasting = {id(value.constant) for value in second.values}
    for node in first.nodes[: -1 if first.tail else None]:
        for value in node.inputs:
            fresh = value.constant is not None and id(value.constant) not in lasting
            if fresh and value.memory in first.changed:
                calls = node.site.calls[: -1 if node.name in obstacles.whole else None]
                what = (
                    "an in-place change to a tensor from an unrecorded call, such as "
                    "torch.from_numpy,"
                )
                obstacles.report(replace(node.site, calls=calls), what)
                return


def _check_whole_modules(tracer: Tracer, changed: set[str], obstacles: CaptureObstacles) -> None:
    """A Python value that an eager module sets exists on one rank, so other code must not read it."""
    by_user = tracer.mentions.by_user
    sets = {(module, name) for module in by_user if module for name in by_user[module] & changed}
    for module, name in sorted(sets | tracer.set_inside):
        if name in by_user.get(None, ()):
            obstacles.leaks(module)


def _unsteady(graph: CapturedGraph) -> NoReturn:
    line = graph.guards[0].node.site.line if graph.guards else "the loss"
    raise Unsupported(
        f"two forward passes on the same batch took different branches at {line}, so the model "
        "cannot be split into stages; try dp"
    )


def _trace(
    subject: CaptureTarget, batch: Any, obstacles: CaptureObstacles
) -> tuple[CapturedGraph, Tracer]:
    try:
        return _trace_once(subject, batch, obstacles, forgetful=True)
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):  # torch.func does not allow such hooks
            raise
        return _trace_once(subject, batch, obstacles, forgetful=False)


def _trace_once(
    subject: CaptureTarget, batch: Any, obstacles: CaptureObstacles, forgetful: bool
) -> tuple[CapturedGraph, Tracer]:
    tracer = Tracer(subject.weights, obstacles)
    with subject.surround():
        return tracer.trace(subject.loss, batch, forgetful), tracer


def _compare(first: CapturedGraph, second: CapturedGraph, obstacles: CaptureObstacles) -> None:
    """Reports the first difference between two passes as a graph break."""
    for one, other in zip_longest(first.nodes, second.nodes):
        if one and other and _returns(one) != _returns(other) and _does(one) == _does(other):
            if one.kind == "whole" and one.name in obstacles.whole:
                obstacles.leaks(one.name)
                return
        elif one and other and _does(one) == _does(other):
            continue
        # The two passes may be in different modules by now, so blame a module that contains both.
        one, other = one or other, other or one
        shared = [a for a, b in zip(one.site.calls, other.site.calls, strict=False) if a == b]
        around = shared[:-1] if one.kind == "whole" and one.name in obstacles.whole else shared
        site = SourceLocation(min(one.site.event, other.site.event), tuple(around), one.site.line)
        obstacles.report(site, "a torch call that differs between forward passes")
        return
    if _described(first.result) != _described(second.result):
        obstacles.report(
            SourceLocation(len(first.script), (), "the loss"),
            "a returned count that differs between forward passes",
        )


def _does(node: Node) -> str:
    return (
        f"{node.kind} {node.name} {_described(node.arguments)} {node.grad_enabled} {node.autocast}"
    )


def _returns(node: Node) -> str:
    return f"{[(value.layout.shape, value.layout.dtype) for value in node.outputs]} {node.rest}"


def _described(nest: Any) -> str:
    return repr(map_arguments(_describe, nest))


def _describe(leaf: Any) -> Any:
    if isinstance(leaf, Value):
        if leaf.constant is None or leaf.constant.numel() > _MOST_HASHED or not leaf.layout.strided:
            return f"%{leaf.index}"
        return leaf.constant.tolist()
    if isinstance(leaf, np.ndarray):
        return leaf.tolist()
    return type(leaf).__name__ if " at 0x" in repr(leaf) else leaf


def digest(graph: CapturedGraph) -> str:
    """A hash of the graph's calls and shapes. It ignores device indices, so ranks can compare it."""
    text = "\n".join(f"{node.name} {_returns(node)}" for node in graph.nodes)
    return hashlib.sha256(_DEVICE_INDEX.sub(r"\1", text).encode()).hexdigest()


def _notes(obstacles: CaptureObstacles, tracer: Tracer) -> list[str]:
    """The plan's notes, which tell the user what limited the choice of cuts."""
    by_reason: dict[str, list[str]] = {}
    for name, reason in obstacles.whole.items():
        by_reason.setdefault(reason, []).append(name)
    notes = [
        (
            f"no cut can fall inside {names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)}, "
            f"because of {reason}"
        )
        for reason, names in by_reason.items()
        if reason
    ]
    if torch_private.names_a_checkpoint(tracer.mentions.first):
        notes.append(
            "the model's own torch.utils.checkpoint calls save no memory in a pipeline; use "
            "recompute"
        )
    return notes + (
        [f"the last stage runs everything after {obstacles.tail[1]}"] if obstacles.tail else []
    )

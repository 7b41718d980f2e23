"""Records passes until one meets no new obstacle, and a second one agrees with it."""

import copy
import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np
import torch
from torch import nn

from steplab.spec.errors import Unsupported
from steplab.train.dice import dice_kept
from steplab.train.pipeline.graph import Graph, Node, Site, Value, map_arguments
from steplab.train.pipeline.obstacles import Obstacles
from steplab.train.pipeline.settings import Settings
from steplab.train.pipeline.tracer import Tracer
from steplab.train.pipeline.weights import Weights

_MOST_PASSES = 30
_MOST_HASHED = 100_000


@dataclass(frozen=True)
class Subject:
    """What is split."""

    weights: Weights
    loss: Callable[[Any, Any], Any]
    surround: Callable[[], AbstractContextManager[Any]]
    whole: set[str]
    """Modules to keep whole from the start."""


def capture(subject: Subject, batches: Sequence[Any]) -> tuple[Graph, Settings]:
    """The graph of the first batch, and the Python values that it took for fixed.

    The last batch is that of the second pass. The model and the generators are left as they were.
    """
    obstacles = Obstacles(subject.weights.model, subject.whole)
    with torch.compiler.set_stance("force_eager"):
        for _ in range(_MOST_PASSES):
            obstacles.begin_pass()
            with undone(subject.weights):
                found = _attempt(subject, batches, obstacles)
            if found:
                graph, tracer = found
                graph.notes = _notes(obstacles)
                return graph, Settings(
                    subject.weights.model, subject.loss, tracer, set(obstacles.whole)
                )
    raise Unsupported("the model does something else in every pass, so it cannot be split; try dp")


def _attempt(
    subject: Subject, batches: Sequence[Any], obstacles: Obstacles
) -> tuple[Graph, Tracer] | None:
    graph, tracer = _trace(subject, batches[0], obstacles)
    if obstacles.stale:
        return None
    settings = Settings(subject.weights.model, subject.loss, tracer, set(obstacles.whole))
    # From where the first pass left the model, so that a counter or a cache shows.
    second, _ = _trace(subject, batches[-1], obstacles)
    if obstacles.stale:
        return None
    if [guard.answer for guard in graph.guards] != [guard.answer for guard in second.guards]:
        return _attempt(subject, batches[:1], obstacles) if len(batches) > 1 else _unsteady(graph)
    _compare(graph, second, obstacles)
    for name, site in settings.changed_variables():
        if obstacles.tail is None or site.event < obstacles.tail[0]:
            obstacles.report(site, f"the variable {name}, which the pass changes,")
    return None if obstacles.stale else (graph, tracer)


def _unsteady(graph: Graph) -> None:
    line = graph.guards[0].node.site.line if graph.guards else "the loss"
    raise Unsupported(
        f"one batch gave two different passes at {line}, so the model cannot be split"
    )


def _trace(subject: Subject, batch: Any, obstacles: Obstacles) -> tuple[Graph, Tracer]:
    try:
        return _trace_once(subject, batch, obstacles, forgetful=True)
    except RuntimeError as error:
        if "saved tensor hooks" not in str(error):  # which torch.func refuses
            raise
        return _trace_once(subject, batch, obstacles, forgetful=False)


def _trace_once(
    subject: Subject, batch: Any, obstacles: Obstacles, forgetful: bool
) -> tuple[Graph, Tracer]:
    tracer = Tracer(subject.weights, obstacles)
    with subject.surround():
        return tracer.trace(subject.loss, batch, forgetful), tracer


def _compare(first: Graph, second: Graph, obstacles: Obstacles) -> None:
    for one, other in zip_longest(first.nodes, second.nodes):
        if one and other and _returns(one) != _returns(other) and _does(one) == _does(other):
            if one.kind == "whole" and one.name in obstacles.whole:
                obstacles.leaks(one.name)
                return
        elif one and other and _does(one) == _does(other):
            continue
        # Each pass may be in a module of its own by now, so blame what is around both.
        one, other = one or other, other or one
        shared = [a for a, b in zip(one.site.calls, other.site.calls, strict=False) if a == b]
        around = shared[:-1] if one.kind == "whole" and one.name in obstacles.whole else shared
        site = Site(min(one.site.event, other.site.event), tuple(around), one.site.line)
        obstacles.report(site, "a call that differs from pass to pass")
        return
    if _described(first.result) != _described(second.result):
        obstacles.report(
            Site(len(first.script), (), "the loss"), "a count that differs from pass to pass"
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


def digest(graph: Graph) -> str:
    """Equal on ranks that recorded the same calls on the same shapes."""
    text = "\n".join(f"{node.name} {_returns(node)}" for node in graph.nodes)
    return hashlib.sha256(text.encode()).hexdigest()


def _notes(obstacles: Obstacles) -> list[str]:
    by_reason: dict[str, list[str]] = {}
    for name, reason in obstacles.whole.items():
        by_reason.setdefault(reason, []).append(name)
    notes = [
        f"{names[0]}{f' and {len(names) - 1} more' * (len(names) > 1)} kept whole for {reason}"
        for reason, names in by_reason.items()
        if reason
    ]
    return notes + ([f"nothing is cut after {obstacles.tail[1]}"] if obstacles.tail else [])


@contextmanager
def undone(weights: Weights) -> Iterator[None]:
    """Puts back the modules' attributes and the random generators."""
    kept = [(module, _attributes(module)) for module in weights.model.modules()]
    with dice_kept(weights.device):
        try:
            yield
        finally:
            for module, attributes in kept:
                vars(module).clear()
                for name, (value, contents) in attributes.items():
                    vars(module)[name] = _refilled(value, contents)


def _contents(value: Any) -> Any:
    if type(value) is torch.Tensor and value.numel() <= _MOST_HASHED and not value.requires_grad:
        return value.clone()  # a counter, perhaps
    return copy.copy(value) if type(value) in (list, dict, set) else None


def _attributes(module: nn.Module) -> dict[str, tuple[Any, Any]]:
    return {name: (value, _contents(value)) for name, value in vars(module).items()}


def _refilled(container: Any, contents: Any) -> Any:
    if isinstance(contents, torch.Tensor):
        if contents.layout == torch.strided and not torch.equal(container, contents):
            container.copy_(contents)
    elif contents is not None:
        container.clear()
        (container.extend if isinstance(container, list) else container.update)(contents)
    return container

"""The graph of one forward pass: torch calls, and the modules that they ran in."""

import inspect
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

Key = int | str
"""An argument's position or keyword."""
Site = tuple[str, int]
"""The qualified name of a function, and a line in it."""

ENTER, LAYER, CLOSED, WRITTEN, RESULT = (
    "a module's argument",
    "a linear layer",
    "a module that is split as a whole",
    "a write through a view",
    "the loss",
)
"""The names of the nodes that are not torch calls."""


@dataclass(eq=False)
class TracedTensor:
    shape: tuple[int, ...]
    differentiable: bool = False
    """Whether a gradient may flow into it. Frozen weights count, since they may be unfrozen."""
    parameter: str | None = None
    producer: "TracedCall | None" = None
    consumers: list["TracedCall"] = field(default_factory=list)
    overwritten: bool = False

    @property
    def ndim(self) -> int:
        return len(self.shape)


@dataclass(eq=False)
class ModuleRun:
    """One call of a module, which made the nodes from `start` up to `end`."""

    name: str
    start: int
    end: int = 0
    entries: list["TracedCall"] = field(default_factory=list)
    outputs: dict[int | None, TracedTensor] = field(default_factory=dict)
    """By position in the tuple that it returned, or under None if it returned a tensor."""


@dataclass(eq=False)
class TracedCall:
    index: int
    name: str
    stack: tuple[ModuleRun, ...]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[TracedTensor]
    """The tensors whose values it reads."""
    outputs: list[TracedTensor] = field(default_factory=list)
    target: str = ""
    """The module of a LAYER or CLOSED node."""
    keys: tuple[Key, ...] = ()
    """The arguments that the tensor of an ENTER node was passed as."""
    site: Site = ("", 0)

    @property
    def module(self) -> str:
        return self.stack[-1].name if self.stack else ""

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    def describe(self) -> str:
        if self.target:
            return self.target
        return self.name if self.name == RESULT else f"{self.name} in {self.module or 'the model'}"


@dataclass
class PassGraph:
    nodes: list[TracedCall] = field(default_factory=list)
    runs: list[ModuleRun] = field(default_factory=list)
    parameters: dict[str, TracedTensor] = field(default_factory=dict)
    calls: dict[str, list[TracedCall]] = field(default_factory=dict)
    """The LAYER and CLOSED nodes of each module."""


class CannotSplit(Exception):
    """The message says why. `node` is where it showed, if at one call."""

    def __init__(self, reason: str, node: TracedCall | None = None) -> None:
        super().__init__(f"{node.describe()} {reason}" if node else reason)
        self.node = node


def common_run(nodes: Sequence[TracedCall]) -> ModuleRun | None:
    """The innermost call of a module that made all these nodes."""
    levels = zip(*(node.stack for node in nodes), strict=False)
    shared = [level[0] for level in levels if all(run is level[0] for run in level)]
    return shared[-1] if shared else None


def calling_site() -> Site:
    """Where the model's own code makes the current call."""
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        package = f"{frame.f_globals.get('__name__')}."
        if not package.startswith(("torch.", "torchao.", "steplab.train.", "contextlib.")):
            return frame.f_code.co_qualname, line
    return "", 0


def flatten(nest: Any) -> list[Any]:
    """The leaves of a call's arguments, including the bounds of slices."""
    if isinstance(nest, (tuple, list)):
        return [leaf for item in nest for leaf in flatten(item)]
    if isinstance(nest, dict):
        return flatten(list(nest.values()))
    return [nest.start, nest.stop, nest.step] if isinstance(nest, slice) else [nest]


def refill(nest: Any, leaves: Iterator[Any]) -> Any:
    """The same arguments with other leaves."""
    if isinstance(nest, (tuple, list)):
        items = [refill(item, leaves) for item in nest]
        return items if isinstance(nest, list) else tuple(items)
    if isinstance(nest, dict):
        return {key: refill(item, leaves) for key, item in nest.items()}
    if isinstance(nest, slice):
        return slice(next(leaves), next(leaves), next(leaves))
    return next(leaves)


def with_sizes(name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The same call, with `view_as` as a `view`, since only one of its tensors may be split."""
    if name not in ("view_as", "reshape_as"):
        return name, func, args, kwargs
    tensor, other = tuple(args) + tuple(kwargs.values())
    sized = (tensor, tuple(other.shape))
    if name == "view_as":
        return "view", torch.Tensor.view, sized, {}
    return "reshape", torch.Tensor.reshape, sized, {}


_OPERATORS = {"__iadd__": "add", "__isub__": "sub", "__imul__": "mul", "__truediv__": "div"}


@torch.compiler.assume_constant_result
def name_of(function: Any) -> str:
    """One name for a function, its method, its operator and their in-place forms."""
    name = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
    return _OPERATORS.get(name, name.strip("_"))

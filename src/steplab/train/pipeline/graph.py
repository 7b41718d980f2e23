"""One pass of `loss(model, batch)`, as a list of calls on tensors."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class TensorLayout:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: str
    strided: bool = True

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorLayout":
        strided = tensor.layout == torch.strided and not tensor.is_nested
        shape = () if tensor.is_nested else tuple(tensor.shape)
        return cls(
            shape, tensor.stride() if strided else (), tensor.dtype, tensor.device.type, strided
        )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def order(self) -> list[int]:
        """The dimensions from the outermost in memory to the innermost."""
        return sorted(range(len(self.shape)), key=lambda dim: -self.stride[dim])

    @property
    def dense(self) -> bool:
        """Whether the elements fill their memory, so that a copy can have the same strides."""
        if not self.strided:
            return False
        dims = [dim for dim in self.order if self.shape[dim] > 1]
        sizes = [self.shape[dim] for dim in dims]
        return all(self.stride[dim] == math.prod(sizes[i + 1 :]) for i, dim in enumerate(dims))

    def stand_in(self, device: torch.device | str) -> Tensor:
        """Zeros of this shape that take no memory."""
        return torch.zeros((), dtype=self.dtype, device=device).expand(self.shape)


class Origin(IntEnum):
    """What a tensor's values can depend on."""

    NOTHING = 0
    CONSTANT = 1
    """Tensors from outside the pass that every rank has. A script may change them between steps."""
    BATCH = 2
    ANYTHING = 3


@dataclass(eq=False)
class Value:
    """A tensor. One that is changed in place stays the same value."""

    index: int
    layout: TensorLayout
    origin: Origin
    memory: int
    """Values that share memory have the same number."""
    requires_grad: bool = False
    producer: int | None = None
    """The position of the node that made it. Without one, it is one of the next three."""
    leaf: int | None = None
    """Its place among the batch's tensors."""
    state: str | None = None
    """Its name among the model's parameters and buffers."""
    constant: Tensor | None = None
    unsure: bool = False
    """Whether it comes from code that may take another branch next time."""


Call = tuple[str, int]
"""A module's name, and the how-manieth call of it this is."""


@dataclass(frozen=True)
class SourceLocation:
    """Where in the user's program something happened."""

    event: int
    """How many torch calls came before it."""
    calls: tuple[Call, ...]
    """The modules that were running, the outermost first."""
    line: str


@dataclass(eq=False)
class Node:
    kind: str
    """`op`; `whole` for a module or an autograd function that runs as it was written; `tail`."""
    name: str
    target: Any
    site: SourceLocation
    arguments: Any = ((), {})
    """Its `(args, kwargs)`, with Values for tensors."""
    inputs: list[Value] = field(default_factory=list)
    """Also the parameters and buffers that it reaches by itself."""
    outputs: list[Value] = field(default_factory=list)
    writes: list[Value] = field(default_factory=list)
    returns_tensor: bool = False
    is_view: bool = False
    """It only looks at its inputs anew, so a later stage can do that again for itself."""
    grad_enabled: bool = True
    autocast: torch.dtype | None = None
    rest: str = ""
    """For `whole`, what it returned apart from tensors, which later nodes have taken for fixed."""


@dataclass(frozen=True)
class UncutRange:
    """Nodes `first` to `last` must be in one stage."""

    first: int
    last: int
    why: str


@dataclass(frozen=True)
class Guard:
    """Python read something from the batch. The graph holds only where it reads the same."""

    node: Node
    answer: Any
    position: int
    """The number of nodes before it."""


@dataclass(frozen=True)
class CallBeforeTail:
    """A torch call before the tail, with enough of its result to pretend that it ran."""

    target: Any
    result: Any
    outputs: list[Value | int]
    """For each tensor in the result, its value, or its place among the call's own tensors."""


@dataclass
class CapturedGraph:
    nodes: list[Node] = field(default_factory=list)
    values: list[Value] = field(default_factory=list)
    result: Any = None
    """What the loss returned, with Values for tensors. Unused when there is a tail."""
    spans: list[UncutRange] = field(default_factory=list)
    guards: list[Guard] = field(default_factory=list)
    script: list[CallBeforeTail] = field(default_factory=list)
    changed: set[int] = field(default_factory=set)
    """The memory that is written to in place."""
    reached: set[str] = field(default_factory=set)
    """The parameters that the loss's gradient reached."""
    grad_enabled: bool = True
    autocast: torch.dtype | None = None
    notes: list[str] = field(default_factory=list)
    leaky: frozenset[str] = frozenset()
    """The modules that could not be kept whole."""

    @property
    def tail(self) -> Node | None:
        """The last node, if from there on the user's Python has to run as it was written."""
        return self.nodes[-1] if self.nodes and self.nodes[-1].kind == "tail" else None

    def ancestors(self, guard: Guard) -> list[Node]:
        """The nodes that make what the guard reads."""
        needed, found = {value.memory for value in guard.node.inputs}, []
        for node in reversed(self.nodes[: guard.position]):
            if any(value.memory in needed for value in (*node.outputs, *node.writes)):
                needed.update(value.memory for value in node.inputs)
                found.append(node)
        return found[::-1]

    def sources(self, guard: Guard) -> list[Value]:
        """The buffers and constants that its answer depends on."""
        inputs = (value for node in (*self.ancestors(guard), guard.node) for value in node.inputs)
        return [value for value in inputs if value.state or value.constant is not None]


def map_arguments(function: Callable[[Any], Any], nest: Any) -> Any:
    """Applies `function` to whatever is not a plain container."""
    kind = type(nest)
    if kind in (tuple, list):
        return kind(map_arguments(function, item) for item in nest)
    if isinstance(nest, tuple) and hasattr(nest, "_make"):
        return nest._make(map_arguments(function, item) for item in nest)
    if kind is dict:
        return {key: map_arguments(function, item) for key, item in nest.items()}
    if kind is slice:
        return slice(*map_arguments(function, (nest.start, nest.stop, nest.step)))
    if isinstance(nest, tuple | list) and any(isinstance(item, Tensor) for item in nest):
        return tuple(map_arguments(function, item) for item in nest)  # such as torch.max's result
    return function(nest)


def leaves(nest: Any, kind: type = object) -> list[Any]:
    """The leaves of that type, in the order that `map_arguments` visits them."""
    found: list[Any] = []
    map_arguments(lambda leaf: found.append(leaf) if isinstance(leaf, kind) else None, nest)
    return found

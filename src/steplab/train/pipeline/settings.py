"""The Python values that a graph took for fixed. When one changes, it is recorded anew.

Watched are the variables that the recorded lines name, the modules' plain attributes, children and
hooks, each weight's attributes, and whether it is trained.
"""

import weakref
import zlib
from collections import UserDict
from collections.abc import Container, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import nn

from steplab.train.pipeline import torch_private, variables
from steplab.train.pipeline.graph import SourceLocation
from steplab.train.pipeline.obstacles import CaptureObstacles

if TYPE_CHECKING:
    from steplab.train.pipeline.tracer import Tracer

_DEEPEST = 6


class CapturedConstants:
    def __init__(
        self,
        model: nn.Module,
        loss: Any,
        tracer: "Tracer",
        obstacles: CaptureObstacles,
        as_written: bool = False,
    ) -> None:
        """`as_written` adds the variables of code that is not recorded."""
        inside = {each for name in obstacles.whole for each in model.get_submodule(name).modules()}
        self._modules = [module for module in model.modules() if module not in inside]
        self._model, self._loss, self._scopes = model, loss, tracer.mentions.scopes
        self._sites = {
            name: site
            for name, site in tracer.mentions.first.items()
            if obstacles.tail is None or site.event < obstacles.tail[0]
        }
        if as_written:
            names = set().union(*tracer.mentions.by_user.values())
            self._sites = dict.fromkeys(names | {"forward"}, SourceLocation(0, (), "the loss"))
        # A counter that the tail advances is watched if a line before the tail may read it.
        self._assigned = {
            (id(vars(module)), name)
            for (module, name), to_tensor in tracer.assigned.items()
            if to_tensor or module in inside or name not in self._sites
        }
        self._then, self._structure_then = self._read(), self._structure()

    def hold(self) -> bool:
        return self._structure() == self._structure_then and self._read() == self._then

    def changed_variables(self) -> Iterator[tuple[str, SourceLocation]]:
        """Each with the first place from which the pass could have read it."""
        now = self._read()
        for key, old in self._then.items():
            path = key[1]
            if now.get(key) != old and (
                sites := [self._sites[n] for n in path if n in self._sites]
            ):
                yield path[-1], max(reversed(sites), key=lambda site: site.event)

    def _read(self) -> dict[tuple[int, tuple[str, ...]], Any]:
        found = variables.reachable(
            [self._model, self._loss], self._scopes.items(), set(self._sites)
        )
        return {
            (id(owner), path): _summary(value)
            for owner, name, value, path in found
            if (id(owner), name) not in self._assigned
        }

    def _structure(self) -> list[Any]:
        return [
            [(torch_private.hook_counts(module), *module.children()) for module in self._modules],
            [
                (weight.requires_grad, _summary(_named_attributes(weight, self._sites)))
                for weight in self._model.parameters()
            ],
        ]


def _named_attributes(weight: nn.Parameter, names: Container[str]) -> dict[str, Any]:
    return {name: value for name, value in vars(weight).items() if name in names}


class _Same:
    """Equal for one object. It keeps that alive, so that no other takes its address."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self._value is other._value


def _summary(value: Any, depth: int = _DEEPEST) -> Any:
    if type(value) in variables.SCALARS or isinstance(value, np.generic):
        return value if value == value else "nan"
    if not depth or isinstance(value, nn.Parameter | weakref.ref):  # an RNN lists its weights
        return None
    if isinstance(value, variables.CONTAINERS):
        if len(value) > variables.LONGEST:
            return len(value)
        items = value.items() if isinstance(value, dict | UserDict) else value
        return [_summary(item, depth - (not isinstance(item, tuple))) for item in items]
    if isinstance(value, np.ndarray) and value.size <= variables.LONGEST**2:
        return value.shape, zlib.crc32(value.tobytes())
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        return _summary(value.get_state())
    return _Same(value)

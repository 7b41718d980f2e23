"""Runs a model truly in fp64, on the random numbers that it drew in its own precision.

`model.double()` is not enough: models cast to fp32 by name, and random fp64 numbers are other
numbers than random fp32 ones.
"""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from steplab.spec.errors import Unsupported
from steplab.train.torch_private import OperatorMode, map_leaves

aten = torch.ops.aten
Draws = list[tuple[Any, Tensor]]

_WIDER = {
    **dict.fromkeys((torch.float32, torch.float16, torch.bfloat16), torch.float64),
    torch.complex64: torch.complex128,
}
_DRAWING = {
    *(aten.bernoulli, aten.rand, aten.rand_like, aten.randn, aten.randn_like, aten.normal),
    *(aten.randint, aten.randint_like, aten.randperm, aten.multinomial, aten.native_dropout),
    *(aten.bernoulli_, aten.uniform_, aten.normal_, aten.exponential_, aten.random_),
}


class Replay(OperatorMode):
    def rewind(self) -> None:
        """Starts a run."""


class Recording(Replay):
    """Keeps every random number that is drawn."""

    def rewind(self) -> None:
        self.draws: Draws = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise Unsupported(
                "the model or its loss talks to other ranks, so one process cannot be its "
                "reference; check it with dp 1"
            )
        result = func(*args, **(kwargs or {}))
        if func.overloadpacket in _DRAWING:
            drawn = result[1] if func.overloadpacket is aten.native_dropout else result
            self.draws.append((func.overloadpacket, drawn.clone()))
        return result


class Promoting(Replay):
    """Makes every floating-point operand and result fp64, and plays the draws back."""

    def __init__(self, draws: Draws) -> None:
        super().__init__()
        self._recorded = draws

    def rewind(self) -> None:
        self._draws = deque(self._recorded)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is aten.view.dtype:  # reads the bits of the format that it names
            return func(*args, **kwargs)
        # A copy of a tensor that is written to, or viewed, would not be that tensor.
        kept = args[:1] if func.is_view or func.__name__.split(".")[0].endswith("_") else ()
        if func is aten.lift_fresh.default:
            kept = ()
        wide, kwargs = map_leaves(_widened, (args[len(kept) :], kwargs))
        result = func(*kept, *wide, **kwargs)
        if func.overloadpacket in _DRAWING:
            self._play_back(func.overloadpacket, result, wide)
        return result

    def _play_back(self, operator: Any, result: Any, args: Any) -> None:
        target = result[1] if operator is aten.native_dropout else result
        # A fused kernel may have drawn where fp64 has no such kernel. That shows as noise.
        if not self._draws or (self._draws[0][0], self._draws[0][1].shape) != (
            operator,
            target.shape,
        ):
            return
        target.copy_(self._draws.popleft()[1])
        if operator is aten.native_dropout and args[2] is not False and args[1] < 1:
            result[0].copy_(args[0] * target / (1 - args[1]))


def _widened(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return _WIDER.get(value, value)
    if isinstance(value, Tensor) and value.dtype in _WIDER:
        return value.to(_WIDER[value.dtype])
    return value

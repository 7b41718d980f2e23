"""How layers compute under mixed-bf16 and fp8, beyond using bf16 weights.

Buffers stay in fp32, so a layer may get an fp32 input, as after a table of positions was added. It
then casts that input. A norm with running statistics needs weights in their dtype. And under fp8
the chosen linear layers use the float8 product.

Each such layer has a subclass of its own class during the passes only. Hooks would do the same, but
a pipeline cannot cut around a hook, and between steps the model is exactly the user's.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from steplab.train import float8, torch_private
from steplab.train.float8_layers import is_conv1d

_CAST_INPUTS: tuple[type[nn.Module], ...] = (
    *(nn.Linear, nn.Bilinear, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.PReLU),
    *(nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.MultiheadAttention, nn.RNN, nn.LSTM, nn.GRU),
)
_STOCK_FORWARDS = {kind.forward for kind in _CAST_INPUTS}


class MixedLayers:
    def __init__(
        self, model: nn.Module, dtype: torch.dtype, in_float8: Collection[str], recipe: str | None
    ) -> None:
        """`in_float8` are the names of the layers that use `recipe`."""
        self._model, self._dtype, self._recipe = model, dtype, recipe
        self._in_float8 = set(in_float8)
        self.find_layers()

    def find_layers(self) -> None:
        """Call it again once layouts have changed the modules or their classes."""
        self._classes: list[tuple[nn.Module, type, type]] = []
        self._twins: dict[nn.Module, nn.Module] = {}
        for name, module in self._model.named_modules():
            kind: Any = type(module)
            recipe = self._recipe if name in self._in_float8 else None
            if _has_running_statistics(module):
                self._classes.append((module, kind, _run_by_twin(kind)))
                self._twins[module] = _twin(module)
            elif recipe or is_conv1d(module) or isinstance(module, _CAST_INPUTS):
                mixed = _mixed(kind, self._dtype, recipe, is_conv1d(module))
                self._classes.append((module, kind, mixed))

    @contextmanager
    def applied(self) -> Iterator[None]:
        if any(type(module) is not own for module, own, _ in self._classes):
            self.find_layers()
        for module, _, mixed in self._classes:
            object.__setattr__(module, "__class__", mixed)
        for module, twin in self._twins.items():
            vars(module)["fp32_twin"] = twin
        try:
            yield
        finally:
            for module in self._twins:
                vars(module).pop("fp32_twin", None)
            for module, own, _ in self._classes:
                object.__setattr__(module, "__class__", own)


def _has_running_statistics(module: nn.Module) -> bool:
    weights, buffers = torch_private.tensor_tables(module)
    return buffers.get("running_var") is not None and weights.get("weight") is not None


@cache  # a new class would make torch.compile compile again
def _mixed(kind: Any, dtype: torch.dtype, recipe: str | None, transposed: bool) -> type:
    """`float8.linear` reads the two attributes, also where a layout has replaced `forward`."""
    members: dict[str, Any] = {"mixed_dtype": dtype, "float8_recipe": recipe}
    if recipe and (transposed or kind.forward is nn.Linear.forward):
        members["forward"] = _transposed_forward if transposed else _linear_forward
    elif transposed or kind.forward in _STOCK_FORWARDS:
        members["forward"] = _casting_inputs(kind.forward, dtype)
    return _subclass(kind, members)


def _twin(norm: Any) -> nn.Module:
    """The same norm, with the same state, whose weights read as fp32. Only its `forward` is given
    the twin, because FSDP reads the weights from the norm and must find its own."""
    kind: Any = type(norm)
    twin: nn.Module = object.__new__(_with_fp32_weights(kind))
    object.__setattr__(twin, "__dict__", vars(norm))
    return twin


@cache
def _run_by_twin(kind: Any) -> type:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return kind.forward(self.fp32_twin, *args, **kwargs)

    return _subclass(kind, {"forward": forward})


@cache
def _with_fp32_weights(kind: Any) -> Any:
    return _subclass(kind, {name: _widened(name) for name in ("weight", "bias")})


def _subclass(kind: Any, members: dict[str, Any]) -> type:
    return type(kind)(kind.__name__, (kind,), members)


def _linear_forward(self: Any, input: Tensor) -> Tensor:
    return float8.linear(self, input, self.weight, self.bias)


def _transposed_forward(self: Any, x: Tensor) -> Tensor:
    return float8.linear(self, x, self.weight.t(), self.bias)


def _casting_inputs(stock: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    def cast(value: Any) -> Any:
        if type(value) is tuple:  # an LSTM's state
            return tuple(cast(each) for each in value)
        wide = isinstance(value, Tensor) and value.dtype == torch.float32
        return value.to(dtype) if wide else value

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        return stock(self, *cast(args), **{key: cast(value) for key, value in kwargs.items()})

    return forward


def _widened(name: str) -> property:
    def read(self: Any) -> Any:
        weight = torch_private.tensor_tables(self)[0].get(name)
        return weight if weight is None else weight.to(self.running_var.dtype)

    return property(read)

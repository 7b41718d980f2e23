"""FSDP2's unit of gathering and scattering, kept beside the model instead of inside it.

FSDP2 learns of a backward pass from the tensors that enter and leave a module. Here those are a
token of no meaning, and not activations. Autograd runs its nodes in the reverse order of their
creation, so a call's two tokens bracket its backward pass, and they do so on every rank, whether
or not that rank's loss depends on the call.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from steplab.core.errors import Unsupported
from steplab.train import torch_private
from steplab.train.parameters import share_attributes

Places = Sequence[tuple[nn.Module, str]]
"""The attributes at which one parameter is registered: several if it is tied."""


class _Gathered(nn.Parameter):
    """A whole weight, on which a change through `.data` counts as a new version too."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value)


class FsdpUnit(nn.Module):
    """Owns some parameters. Whatever FSDP puts in their place appears in the model too, with their
    attributes and hooks."""

    def __init__(self, places: Mapping[str, Places], inner: Sequence["FsdpUnit"] = ()) -> None:
        super().__init__()
        self.names = list(places)
        self.used: set[str] = set()
        """The parameters that have had a gradient on this rank."""
        self.watches_data = True
        self.inner = nn.ModuleList(inner)
        self._sharded: dict[str, Tensor] = {}
        self._places = {f"weight{index}": found for index, found in enumerate(places.values())}
        for key, found in self._places.items():
            parameter = getattr(*found[0])
            parameter.data = parameter.data.contiguous()  # FSDP2 shards no other layout
            self.register_parameter(key, parameter)

    def __setattr__(self, key: str, value: Any) -> None:
        places = vars(self).get("_places", {}).get(key, ())
        if places and vars(old := getattr(self, key)) is not vars(value):
            share_attributes(old, value)
            torch_private.share_gradient_hooks(old, value)
            if self._sharded.setdefault(key, value) is not value and self.watches_data:
                value.__class__ = _Gathered if type(value) is nn.Parameter else type(value)
        super().__setattr__(key, value)
        for module, name in places:
            setattr(module, name, value)

    def weights(self) -> dict[str, nn.Parameter]:
        """By their names in the model: whole during a call, and sharded otherwise."""
        return dict(zip(self.names, self.parameters(recurse=False), strict=True))

    def forward(self, token: Tensor, work: Callable[[], None]) -> Tensor:
        weights = self.weights()
        if token.requires_grad:
            token.register_hook(lambda _: self._complete_gradients(weights))
        versions = [torch_private.version(weight) for weight in weights.values()]
        work()
        self._follow(weights)
        for (name, weight), version in zip(weights.items(), versions, strict=True):
            if torch_private.version(weight) != version:
                raise Unsupported(
                    f"the forward pass changes parameter {name} in place, and under FSDP it has "
                    "only a temporary copy; try shard none"
                )
        return token.clone()

    def _follow(self, weights: dict[str, nn.Parameter]) -> None:
        """Keeps what the work did to the temporary, whole weights."""
        for key, (name, weight) in zip(self._places, weights.items(), strict=True):
            shard = self._sharded[key]
            if shard.requires_grad != weight.requires_grad:
                shard.requires_grad_(weight.requires_grad)
            if torch_private.gradient_hooks(shard)[1] or torch_private.gradient_hooks(weight)[1]:
                raise Unsupported(
                    f"{name} got a post-accumulate hook after FSDP had sharded it, so no rank has "
                    "its whole accumulated gradient; register it in Workload.model, or try shard "
                    "none"
                )

    def _complete_gradients(self, weights: dict[str, nn.Parameter]) -> None:
        """FSDP2 sends the gradients that exist, so all ranks must have the same ones."""
        for name, weight in weights.items():
            if weight.grad is not None:
                self.used.add(name)
                weight.grad = weight.grad.to_dense()
            elif weight.requires_grad:
                weight.grad = torch.zeros_like(weight)

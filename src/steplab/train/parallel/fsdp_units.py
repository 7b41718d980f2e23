"""The module that `fully_shard` is applied to. It sits beside the model, not inside it.

FSDP2 hooks into the backward pass through the tensors that enter and leave a module. Here those are
dummy tokens, not activations. Autograd runs nodes in the reverse order of their creation, so a
call's two tokens enclose its backward pass. They do so on every rank, even on one whose loss does
not depend on the call.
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
    """A gathered weight. A write through `.data` raises its version too, so it can be detected."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value)


class FsdpUnit(nn.Module):
    """A group of parameters that are gathered together.

    Whenever FSDP replaces one of them here, the replacement is also put into the model, and gets
    the original's attributes and hooks.
    """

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
            self.register_parameter(key, getattr(*found[0]))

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
        """The parameters by their names in the model: gathered during a call, else sharded."""
        return dict(zip(self.names, self.parameters(recurse=False), strict=True))

    def forward(self, token: Tensor, work: Callable[[], None]) -> Tensor:
        weights = self.weights()
        if token.requires_grad:
            token.register_hook(lambda _: self._complete_gradients(weights))
        versions = [torch_private.version(weight) for weight in weights.values()]
        work()
        self._update_shards(weights)
        for (name, weight), version in zip(weights.items(), versions, strict=True):
            if torch_private.version(weight) != version:
                raise Unsupported(
                    f"the forward pass changes parameter {name} in place, but under FSDP that "
                    "change would be lost with the gathered copy; try shard none"
                )
        return token.clone()

    def _update_shards(self, weights: dict[str, nn.Parameter]) -> None:
        """Copies changes of `requires_grad` from the temporary gathered weights to the shards."""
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
        """Gives unused weights zero gradients, since FSDP2 needs the same set on every rank."""
        for name, weight in weights.items():
            if weight.grad is not None:
                self.used.add(name)
                weight.grad = weight.grad.to_dense()
            elif weight.requires_grad:
                weight.grad = torch.zeros_like(weight)

"""One call of `fully_shard`, and what makes its weights behave like those of a plain loop.

FSDP2 puts two new parameters in the place of each weight: the shard, and during a call a gathered
copy. Both get the weight's attributes and hooks here. A change to the copy would be lost, so it is
passed on to the shard or refused.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from steplab.core.errors import Unsupported
from steplab.train import torch_private
from steplab.train.parallel import shards
from steplab.train.parallel.fsdp_layout import Places
from steplab.train.parallel.sharding.order import CollectiveOrder
from steplab.train.parallel.sharding.policy import ShardingPolicy, is_expert
from steplab.train.parallel.sharding.torch_private import intercept_fsdp
from steplab.train.parameters import share_attributes


class _Gathered(nn.Parameter):
    """A gathered weight. A write through `.data` raises its version too, so it can be detected."""

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        self.detach().copy_(value)


class FsdpUnit:
    """Shards `module`, which holds the parameters of `places`. They are gathered together."""

    def __init__(
        self,
        name: str,
        module: nn.Module,
        places: Mapping[str, Places],
        policy: ShardingPolicy,
        *,
        is_root: bool = False,
        order: CollectiveOrder | None = None,
    ) -> None:
        self.name, self._places, self._policy, self._order = name, places, policy, order
        self.module: Any = module
        self.holds_experts = any(map(is_expert, self._in_model().values()))
        self.shards = self._shard(is_root)
        self.gathered: dict[str, nn.Parameter] = {}
        """The copies, once there has been a call. They have memory only while they are in use."""
        self.used: set[str] = set()
        """The parameters that have had a gradient on this rank."""
        self._versions: list[int] = []
        self._called = False
        self._all_reduces = True
        self._unreduced: Sequence[str] = ()
        """Under hsdp, the gradients that FSDP holds back for a later micro-batch's all-reduce."""
        if places:
            intercept_fsdp(module, self._before_gather, self._after_gather, self._before_reduce)

    def _in_model(self) -> dict[str, nn.Parameter]:
        return {name: getattr(*found[0]) for name, found in self._places.items()}

    def _shard(self, is_root: bool) -> dict[str, nn.Parameter]:
        originals = self._in_model()
        plain = [weight for weight in originals.values() if not shards.is_sharded(weight)]
        for weight in plain:
            weight.data = weight.data.contiguous()  # FSDP2 shards no other layout
        self._policy.shard(self.module, list(originals.values()), is_root)
        made = self._in_model()
        for name, original in originals.items():
            _share_all_but_values(original, made[name])
        for weight in plain:  # so that a stale reference fails instead of reading old values
            weight.data = weight.new_empty(0)
        return made

    def begin_pass(self, closing: bool) -> None:
        self._called = False
        if self._policy.hybrid:
            self._all_reduces = closing
            self.module.set_requires_all_reduce(closing, recurse=False)

    def note_call(self) -> None:
        """Call it inside the module's forward."""
        self._called = self._called or torch.is_grad_enabled()

    def register_gathered(self) -> None:
        """Call it inside a recomputed forward. `recompute` has put back the parameters that the
        model had before the block around this module ran, which were the shards."""
        if not self._is_gathered():
            for name, weight in self.gathered.items():
                for module, attribute in self._places[name]:
                    setattr(module, attribute, weight)

    def follow_changes(self) -> None:
        """Passes on to the shards what the forward pass did to the copies, or refuses it."""
        if not self._is_gathered():
            return
        for (name, weight), version in zip(self.gathered.items(), self._versions, strict=True):
            shard = self.shards[name]
            if shard.requires_grad != weight.requires_grad:
                shard.requires_grad_(weight.requires_grad)
            if torch_private.gradient_hooks(shard)[1] or torch_private.gradient_hooks(weight)[1]:
                raise Unsupported(
                    f"{name} got a post-accumulate hook after FSDP had sharded it, so no rank has "
                    "its whole accumulated gradient; register it in Workload.model, or try shard "
                    "none"
                )
            if torch_private.version(weight) != version:
                raise Unsupported(
                    f"the forward pass changes parameter {name} in place, but under FSDP that "
                    "change would be lost with the gathered copy; try shard none"
                )

    def require_reduced(self) -> None:
        """Call it after a backward pass."""
        for name, weight in self.gathered.items():
            if weight.grad is not None:
                raise Unsupported(
                    f"{name} got a gradient after FSDP had reduced those of its block, as happens "
                    "if a weight is kept and used elsewhere; try shard none"
                )

    def _is_gathered(self) -> bool:
        first = next(iter(self.gathered), None)
        return first is not None and getattr(*self._places[first][0]) is self.gathered[first]

    def _before_gather(self) -> None:
        if self._order:
            self._order.require_same(f"gathers the weights of {self.name}")

    def _after_gather(self) -> None:
        if not self.gathered:
            self.gathered = self._in_model()
            for name, weight in self.gathered.items():
                _share_all_but_values(self.shards[name], weight)
                if self._policy.grad_dtype:
                    weight.grad_dtype = self._policy.grad_dtype
                # torch.compile needs plain parameters.
                if type(weight) is nn.Parameter and not self._policy.compiled:
                    weight.__class__ = _Gathered
        self._versions = [torch_private.version(weight) for weight in self.gathered.values()]

    def _before_reduce(self) -> None:
        """Gives unused weights zero gradients, since FSDP2 needs the same set on every rank."""
        used = [name for name, weight in self.gathered.items() if weight.grad is not None]
        if not (used or self._called or self._unreduced):
            return
        self.used.update(used)
        sent = []
        for name, weight in self.gathered.items():
            if weight.grad is None and weight.requires_grad:
                weight.grad = torch.zeros_like(weight, dtype=self._policy.grad_dtype)
            if weight.grad is not None:
                weight.grad = weight.grad.to_dense() if weight.grad.is_sparse else weight.grad
                sent.append(name)
        if self._order and sent:
            self._order.require_same(f"reduces the gradients of {self.name}", sent)
        if self._unreduced and self._unreduced != sent:
            raise Unsupported(
                f"{min({*sent} ^ {*self._unreduced})} is frozen or unfrozen between two "
                "micro-batches, which hsdp cannot add up; do that between steps, or try shard fsdp"
            )
        self._unreduced = () if self._all_reduces else sent


def _share_all_but_values(source: Tensor, target: Tensor) -> None:
    share_attributes(source, target)
    torch_private.share_gradient_hooks(source, target)

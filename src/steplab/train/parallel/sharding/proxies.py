"""`fully_shard` on proxy modules beside the model, for the steps that it cannot follow by itself.

FSDP2 hooks into the backward pass through the tensors that enter and leave a module. Here those are
dummy tokens, not activations. Autograd runs nodes in the reverse order of their creation, so a
call's two tokens enclose its backward pass. They do so on every rank, even on one whose loss does
not depend on the call.

Ranks may call different blocks, as with LayerDrop or routed experts. So before each call the ranks
agree, in host memory, on the next block, and a rank that does not need that block still joins its
collectives. A pipeline's stages do not call blocks, so there all weights are gathered once a step.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from steplab.core.errors import Unsupported
from steplab.train import compiler, torch_private
from steplab.train.blocks import forward_of
from steplab.train.parallel.fsdp_layout import Places
from steplab.train.parallel.layout import LayoutInputs
from steplab.train.parallel.replicas import ModelWithLoss
from steplab.train.parallel.sharding.base import USED_OUTSIDE_BLOCK, ShardedReplicas
from steplab.train.parallel.sharding.order import frozen_on_some
from steplab.train.parallel.sharding.policy import ShardingPolicy, is_expert
from steplab.train.parallel.sharding.units import FsdpUnit

_FAILED = -1


class _Proxy(nn.Module):
    """Holds some of the model's parameters. What FSDP puts in their place goes into the model."""

    def __init__(self, places: Mapping[str, Places], inner: Sequence[FsdpUnit] = ()) -> None:
        super().__init__()
        self.inner = nn.ModuleList(unit.module for unit in inner)
        self._places = {f"weight{index}": found for index, found in enumerate(places.values())}
        for key, found in self._places.items():
            self.register_parameter(key, getattr(*found[0]))

    def __setattr__(self, key: str, value: Any) -> None:
        super().__setattr__(key, value)
        for module, name in vars(self).get("_places", {}).get(key, ()):
            setattr(module, name, value)

    def forward(self, token: Tensor, work: Callable[[], None]) -> Tensor:
        work()
        return token.clone()


class ProxyFsdp(ShardedReplicas):
    def __init__(
        self,
        objective: ModelWithLoss,
        inputs: LayoutInputs,
        places: dict[str, Places],
        blocks: dict[nn.Module, list[str]],
    ) -> None:
        self._host_group = inputs.rank_tensors.mesh.across("gloo")
        self._tokens: list[Tensor] = []
        self._in_block = self._peer_failed = False
        policy = ShardingPolicy(inputs)
        # One unit at a time, so that the whole model is never on the device.
        self._blocks = [
            [_unit(part, policy) for part in _by_mesh({n: places.pop(n) for n in names}) if part]
            for names in blocks.values()
        ]
        inner = [unit for units in self._blocks for unit in units]
        dense, experts = _by_mesh(places)
        outer = [_unit(experts, policy, is_root=True)] if experts else []
        self._root = [_unit(dense, policy, [*inner, *outer], is_root=True), *outer]
        compiler.compile_blocks(blocks, inputs.setup)
        gate = torch.compiler.disable(self._call_block) if policy.compiled else self._call_block
        for index, block in enumerate(blocks):
            block.forward = partial(gate, index, forward_of(block))
        super().__init__(objective, inputs, [*self._root, *inner])

    def _call_block(
        self, index: int, forward: Callable[..., Any], /, *args: Any, **keys: Any
    ) -> Any:
        if torch_private.in_backward():  # the model's own checkpoint is recomputing the block
            return forward(*args, **keys)
        if self._in_block:
            raise Unsupported(USED_OUTSIDE_BLOCK)
        self._wait_for_turn(index)
        units, self._in_block = self._blocks[index], True
        try:
            work = partial(self._run_block, units, lambda: forward(*args, **keys))
            return self._while_gathered(units, work)
        finally:
            self._in_block = False

    def _wait_for_turn(self, index: int) -> None:
        """Joins the collectives of every lower-numbered block that another rank calls first."""
        while (first := self._agree(index)) != index:
            if first == _FAILED:
                self._peer_failed = True
                raise RuntimeError("the forward pass failed on another replica")
            self._while_gathered(self._blocks[first], lambda: None)

    def _agree(self, index: int) -> int:
        """The lowest block index that any replica wants to call next."""
        bounds = torch.tensor([index, -index], device="cpu")
        dist.all_reduce(bounds, dist.ReduceOp.MIN, group=self._host_group)
        least, most = int(bounds[0]), -int(bounds[1])
        if _FAILED < least < most and any(unit.holds_experts for unit in self._blocks[least]):
            self._peer_failed = True
            raise Unsupported(
                "some replicas skip a block whose experts the others need, which ep cannot follow "
                "under FSDP; try ep 1, or shard none"
            )
        return least

    def _while_gathered(self, units: Sequence[FsdpUnit], work: Callable[[], Any]) -> Any:
        """Calls `work` while the weights of these units are gathered."""
        if not units:
            return work()
        unit, results, with_gradients = units[0], [], torch.is_grad_enabled()

        def as_called() -> None:
            unit.note_call()
            with torch.set_grad_enabled(with_gradients):
                results.append(self._while_gathered(units[1:], work))
            unit.follow_changes()

        with torch.set_grad_enabled(self._trains):
            token = torch.zeros((), device=self._device, requires_grad=self._trains)
            self._tokens.append(unit.module(token, as_called))
        return results.pop()

    def forward(self, batch: Any) -> Any:
        self._tokens = []
        return self._while_gathered(self._root, partial(self._forward, batch))

    def _forward(self, batch: Any) -> Any:
        try:
            result = self._loss(batch)
        except Exception:
            if self._blocks and not self._peer_failed:
                self._agree(_FAILED)
            raise
        if self._blocks:
            self._wait_for_turn(len(self._blocks))
        return result

    def _require_same_frozen(self) -> None:
        """Each rank sends a gradient for every weight that it trains, so they must all agree."""
        trained = [weight.requires_grad for *_, weight in self._shards]
        counts = torch.tensor(trained, dtype=torch.int32, device="cpu")
        dist.all_reduce(counts, group=self._host_group)
        for (_, name, _), count in zip(self._shards, counts.tolist(), strict=True):
            if 0 < count < self.size:
                raise frozen_on_some(name)

    def backward(self, loss: Tensor, closing: bool) -> None:
        if self._shards:
            self._require_same_frozen()
        # Backward starts from a single root. Given several, a GPU's autograd thread starts on the
        # first before the rest are queued, and would not run them in the reverse order of their
        # creation.
        (torch.stack(self._tokens).sum() + loss).backward()

    def all_passes(self, work: Callable[[], None]) -> None:
        self._tokens = []
        self._while_gathered(self._root, work)
        if self._trains:
            torch.stack(self._tokens).sum().backward()


def _by_mesh(places: Mapping[str, Places]) -> tuple[dict[str, Places], dict[str, Places]]:
    """The parameters that are not experts under ep, and those that are."""
    experts = {name: at for name, at in places.items() if is_expert(getattr(*at[0]))}
    return {name: at for name, at in places.items() if name not in experts}, experts


def _unit(
    places: Mapping[str, Places],
    policy: ShardingPolicy,
    inner: Sequence[FsdpUnit] = (),
    is_root: bool = False,
) -> FsdpUnit:
    return FsdpUnit("a proxy", _Proxy(places, inner), places, policy, is_root=is_root)

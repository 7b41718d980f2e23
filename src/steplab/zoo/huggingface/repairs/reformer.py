"""Makes transformers' Reformer repeatable, and its gradient that of its loss.

A reversible backward runs each block again, and needs the forward's dropout. transformers' seeds it
from the operating system, and replays the wrong one after an LSH layer's hashing or a second
forward. It also writes to `.grad` behind autograd's back, which DDP cannot follow. The reversible
stack here runs the same blocks, keeps the generator's state with each call, and returns gradients.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.reformer import modeling_reformer as stock


class _Moment:
    """The random and autocast state that a block ran in."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._state = torch.cuda.get_rng_state(device) if _gpus(device) else torch.get_rng_state()
        self._autocast = (
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
        )

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with (
            torch.random.fork_rng(_gpus(self._device)),
            torch.autocast(self._device.type, *self._autocast),
            torch.enable_grad(),
        ):
            if _gpus(self._device):
                torch.cuda.set_rng_state(self._state, self._device)
            else:
                torch.set_rng_state(self._state)
            yield


class _Reversible(torch.autograd.Function):
    """Each block adds a function of one stream to the other; then the two change places."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, layers: Any, options: dict[str, Any], *parameters: Tensor
    ) -> Tensor:
        target = source = hidden
        ctx.parameters, ctx.calls = parameters, []
        for layer in layers:
            moment = _Moment(hidden.device)
            attended = layer.attention(source, **options)
            ctx.calls.append((layer.attention, options | {"buckets": attended.buckets}, moment))
            target, source = source, target + attended.hidden_states
            ctx.calls.append((layer.feed_forward, {}, _Moment(hidden.device)))
            target, source = source, target + layer.feed_forward(source)
        ctx.save_for_backward(target, source)
        return torch.cat([target, source], dim=-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        target, source = ctx.saved_tensors
        of_target, of_source = gradient.chunk(2, dim=-1)
        found: dict[Tensor, Tensor] = {}
        for block, options, moment in reversed(ctx.calls):
            with moment.again():
                # A view, because the hooks of torch's FLOP counter refuse a leaf in autograd.grad.
                fed = target.detach().requires_grad_().view_as(target)
                added = block(fed, **options)
            added = getattr(added, "hidden_states", added)
            own = [p for p in block.parameters() if p.requires_grad]
            of_fed, *of_own = torch.autograd.grad(added, [fed, *own], of_source.to(added.dtype))
            found.update(zip(own, of_own, strict=True))
            target, source = source - added.detach(), target
            of_target, of_source = of_source, of_target + of_fed
        return of_target + of_source, None, None, *map(found.get, ctx.parameters)


class ReformerEncoder(stock.ReformerEncoder):
    """Trains through `_Reversible`, uncompiled: a compiler's dropout could not be replayed."""

    def forward(self, hidden_states: Tensor, attention_mask: Any = None, **options: Any) -> Any:
        if not self.training:
            return super().forward(hidden_states, attention_mask, **options)
        given = {"attention_mask": attention_mask, "num_hashes": options.get("num_hashes")}
        both = self.layer_norm(self._stack(hidden_states, given))
        return stock.ReformerEncoderOutput(F.dropout(both, self.dropout), [], [], None)

    @torch.compiler.disable
    def _stack(self, hidden: Tensor, options: dict[str, Any]) -> Tensor:
        return _Reversible.apply(hidden, self.layers, options, *self.layers.parameters())


class LSHSelfAttention(stock.LSHSelfAttention):
    """Hashes without moving the generator, and in fp32, since each dtype draws other rotations."""

    @torch.compiler.disable
    def _hash_vectors(self, vectors: Tensor, *args: Any, **options: Any) -> Tensor:
        with (
            torch.random.fork_rng(_gpus(vectors.device)),
            torch.autocast(vectors.device.type, enabled=False),
        ):
            return super()._hash_vectors(vectors.float(), *args, **options)


def repair(model: nn.Module) -> None:
    """Changes the model's encoder and hashing in place."""
    for module in model.modules():
        if type(module) is stock.ReformerEncoder:
            module.__class__ = ReformerEncoder
        elif type(module) is stock.LSHSelfAttention:
            module.__class__ = LSHSelfAttention


def _gpus(device: torch.device) -> list[torch.device]:
    return [device] if device.type == "cuda" else []

"""Makes the Reformer of transformers deterministic, and its gradients correct.

A reversible backward pass runs each block again, and needs the forward pass's dropout masks. The
stock code seeds dropout from the operating system, and replays the wrong masks after an LSH layer's
hashing or a second forward pass. It also writes to `.grad` directly, which bypasses DDP's hooks.
The reversible stack here runs the same blocks, saves the RNG state with each call, and returns its
gradients to autograd.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.reformer import modeling_reformer as stock


class _ReplayState:
    """The random and autocast state that a block ran in."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._state = torch.cuda.get_rng_state(device) if _gpus(device) else torch.get_rng_state()
        self._autocast = (
            torch.get_autocast_dtype(device.type),
            torch.is_autocast_enabled(device.type),
        )

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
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
            state = _ReplayState(hidden.device)
            attended = layer.attention(source, **options)
            ctx.calls.append((layer.attention, options | {"buckets": attended.buckets}, state))
            target, source = source, target + attended.hidden_states
            ctx.calls.append((layer.feed_forward, {}, _ReplayState(hidden.device)))
            target, source = source, target + layer.feed_forward(source)
        ctx.save_for_backward(target, source)
        return torch.cat([target, source], dim=-1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        target, source = ctx.saved_tensors
        grad_target, grad_source = gradient.chunk(2, dim=-1)
        grads: dict[Tensor, Tensor] = {}
        for block, options, state in reversed(ctx.calls):
            with state.restored():
                # A view, because the hooks of torch's FLOP counter refuse a leaf in autograd.grad.
                block_input = target.detach().requires_grad_().view_as(target)
                added = block(block_input, **options)
            added = getattr(added, "hidden_states", added)
            params = [p for p in block.parameters() if p.requires_grad]
            grad_input, *grad_params = torch.autograd.grad(
                added, [block_input, *params], grad_source.to(added.dtype)
            )
            grads.update(zip(params, grad_params, strict=True))
            target, source = source - added.detach(), target
            grad_target, grad_source = grad_source, grad_target + grad_input
        return grad_target + grad_source, None, None, *map(grads.get, ctx.parameters)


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
    """Hashes without advancing the RNG, and in fp32, since the random rotations vary by dtype."""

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

"""The user's hooks on parameters, which must see what they would in a plain loop."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steplab.train import torch_private
from steplab.train.parameters import trainable


def has_hooks(parameter: Tensor) -> bool:
    """Whether the user has a hook on its gradient, before or after accumulation."""
    tables = torch_private.gradient_hooks(parameter)
    return any(_is_users(hook) for table in tables if table for hook in table.values())


def copy_hooks(source: Tensor, target: Tensor) -> None:
    """For a parameter that takes another's place for good."""
    before, after = torch_private.gradient_hooks(source)
    with trainable([target] if before or after else []):
        for hook in (before or {}).values():
            target.register_hook(hook)
        for hook in (after or {}).values():
            target.register_post_accumulate_grad_hook(hook)


def wrap_hooks(parameters: Iterable[Tensor], scale: Tensor | None) -> None:
    """Hides the loss scale from hooks, and the undefined gradients that keep DDP from waiting.
    Each hook keeps its key, so its handle still removes it."""
    for parameter in parameters:
        before, after = torch_private.gradient_hooks(parameter)
        if before:
            _wrap(before, _Hook, scale)
        if after and any(map(_is_users, after.values())):
            _wrap(after, partial(_PostAccumulateHook, arrival=_arrival_at(parameter)), scale)


def _wrap(table: dict[int, Any], wrapper: Callable[..., Any], scale: Tensor | None) -> None:
    for key, hook in table.items():
        if isinstance(hook, _Hook):
            hook.scale = scale  # another Trainer may have had this model
        elif _is_users(hook):
            table[key] = wrapper(hook, scale)


class _Arrival:
    """Notes whether a gradient came, since autograd calls post-accumulate hooks either way."""

    defined = True

    def __call__(self, grad: Tensor | None) -> None:
        self.defined = grad is not None


def _arrival_at(parameter: Tensor) -> _Arrival:
    for hook in (torch_private.gradient_hooks(parameter)[0] or {}).values():
        if isinstance(hook, _Arrival):
            return hook
    with trainable([parameter]):
        parameter.register_hook(arrival := _Arrival())
    return arrival


def _is_users(hook: Any) -> bool:
    module = getattr(getattr(hook, "func", hook), "__module__", None) or ""
    return isinstance(hook, _Hook) or not _is_ours(module)


@dataclass
class _Hook:
    hook: Callable[[Tensor], Tensor | None]
    scale: Tensor | None

    def __call__(self, grad: Tensor | None) -> Tensor | None:
        if grad is None or self.scale is None:
            return None if grad is None else self.hook(grad)
        # In fp32, since fp16 would lose the small values that the scale is there for.
        true = _wide(grad) / self.scale
        result = self.hook(true)
        return _scaled(true if result is None else result, self.scale, grad)


@dataclass
class _PostAccumulateHook(_Hook):
    arrival: _Arrival

    def __call__(self, parameter: Any) -> None:
        if not self.arrival.defined:
            return
        if self.scale is None or parameter.grad is None:
            self.hook(parameter)
        else:
            self._on_true_gradient(parameter, parameter.grad, self.scale)

    def _on_true_gradient(self, parameter: Tensor, scaled: Tensor, scale: Tensor) -> None:
        shown = (_wide(scaled) / scale).to(scaled.dtype)
        parameter.grad = shown.clone()
        self.hook(parameter)
        if (left := parameter.grad) is None:
            return
        parameter.grad = _scaled(left, scale, scaled)
        if not (left.is_sparse or scaled.is_sparse):  # a hook that only reads costs no bits
            parameter.grad = torch.where((left == shown).all(), scaled, parameter.grad)


def _wide(grad: Tensor) -> Tensor:
    return grad.to(torch.promote_types(grad.dtype, torch.float32))


def _scaled(true: Tensor, scale: Tensor, before: Tensor) -> Tensor:
    """An overflow stays one, though the hook may have clamped it."""
    finite = torch_private.stored_values(before).isfinite().all()
    return (_wide(true) * torch.where(finite, scale, torch.nan)).to(before.dtype)


def _is_ours(module: str) -> bool:
    """A hook of a zoo model belongs to that model."""
    return module.startswith("steplab.") and not module.startswith("steplab.zoo.")

"""Wraps the user's gradient hooks, so that they see the gradients that a plain loop would give."""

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
    """Copies the gradient hooks to a parameter that permanently replaces `source`."""
    before, after = torch_private.gradient_hooks(source)
    with trainable([target] if before or after else []):
        for hook in (before or {}).values():
            target.register_hook(hook)
        for hook in (after or {}).values():
            target.register_post_accumulate_grad_hook(hook)


def wrap_hooks(parameters: Iterable[Tensor], scale: Tensor | None) -> None:
    """Hides two things from hooks: the loss scale, and the undefined gradients sent for DDP.

    Each hook keeps its key, so its handle still removes it.
    """
    for parameter in parameters:
        before, after = torch_private.gradient_hooks(parameter)
        if before:
            _wrap(before, _Hook, scale)
        if after and any(map(_is_users, after.values())):
            _wrap(after, partial(_PostAccumulateHook, arrival=_arrival_at(parameter)), scale)


def _wrap(table: dict[int, Any], wrapper: Callable[..., Any], scale: Tensor | None) -> None:
    for key, hook in table.items():
        if isinstance(hook, _Hook):
            hook.scale = scale  # another Trainer may have wrapped this model's hooks
        elif _is_users(hook):
            table[key] = wrapper(hook, scale)


class _GradientArrival:
    """Notes whether a gradient arrived. Autograd calls post-accumulate hooks even if none did."""

    defined = True

    def __call__(self, grad: Tensor | None) -> None:
        self.defined = grad is not None


def _arrival_at(parameter: Tensor) -> _GradientArrival:
    for hook in (torch_private.gradient_hooks(parameter)[0] or {}).values():
        if isinstance(hook, _GradientArrival):
            return hook
    with trainable([parameter]):
        parameter.register_hook(arrival := _GradientArrival())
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
        # Unscale in fp32: fp16 would lose the small values that loss scaling protects.
        true = _wide(grad) / self.scale
        result = self.hook(true)
        return _scaled(true if result is None else result, self.scale, grad)


@dataclass
class _PostAccumulateHook(_Hook):
    arrival: _GradientArrival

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
        if not (left.is_sparse or scaled.is_sparse):  # if the hook only read it, avoid rounding
            parameter.grad = torch.where((left == shown).all(), scaled, parameter.grad)


def _wide(grad: Tensor) -> Tensor:
    return grad.to(torch.promote_types(grad.dtype, torch.float32))


def _scaled(true: Tensor, scale: Tensor, before: Tensor) -> Tensor:
    """Scales a hook's result again. It is NaN after an overflow, even if the hook clamped that."""
    finite = torch_private.stored_values(before).isfinite().all()
    return (_wide(true) * torch.where(finite, scale, torch.nan)).to(before.dtype)


def _is_ours(module: str) -> bool:
    """Whether the module is steplab's own. A zoo model's hooks count as the user's."""
    return module.startswith("steplab.") and not module.startswith("steplab.zoo.")

"""Counts the FLOPs of a step while it really runs."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from steplab.train import float8, phases
from steplab.train.flops.tally import FlopTally
from steplab.train.torch_private import OperatorMode, in_backward


def count_flops(work: Callable[[], object]) -> int:
    """The useful floating-point operations in `work()`."""
    return tally_of(work).total


def tally_of(work: Callable[[], object]) -> FlopTally:
    mha = torch.backends.mha
    with ExitStack() as stack:
        stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)  # the fast path hides a layer in one operator
        stack.enter_context(float8.counting_flops())
        counter = _Counter(stack.enter_context(phases.watching()))
        # An optimizer may also step outside its phase, as from a hook in the backward pass.
        stack.enter_context(register_optimizer_step_pre_hook(lambda *_: counter.optimizing(1)))
        stack.enter_context(register_optimizer_step_post_hook(lambda *_: counter.optimizing(-1)))
        with counter:
            work()
    return counter.tally


class _Counter(OperatorMode):
    supports_higher_order_operators = True

    def __init__(self, open_phases: list[str]) -> None:
        super().__init__()
        self.tally, self._phases, self._optimizers = FlopTally(), open_phases, 0

    def optimizing(self, change: int) -> None:
        self._optimizers += change

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        if not self._optimizers and "optimizer" not in self._phases:
            self.tally.see(func, args, kwargs, result, self._is_repeated())
        return result

    def _is_repeated(self) -> bool:
        """Whether a checkpoint is recomputing its forward pass: gradients are on during backward.

        That also holds for a gradient penalty, which is the model's own work. But a gradient
        penalty runs in the forward phase.
        """
        return in_backward() and torch.is_grad_enabled() and "forward" not in self._phases

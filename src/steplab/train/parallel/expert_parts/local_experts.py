"""Runs a module's own `forward` on the experts that this rank holds."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steplab.train.compiler import Loss
from steplab.train.flops.running import not_useful
from steplab.train.parallel.expert_parts import torch_private
from steplab.train.parallel.expert_parts.discovery import FoundExperts
from steplab.train.parallel.expert_parts.interfaces import Forward, TopKInterface


class LocalExperts:
    def __init__(
        self, found: FoundExperts, forward: Forward, part: int, parts: int, compiled: Loss | None
    ) -> None:
        """`compiled` is `call_forward`, compiled."""
        self.name, self.interface = found.name, found.interface
        self._found, self._forward, self._part, self._parts = found, forward, part, parts
        self._compiled = compiled if isinstance(found.interface, TopKInterface) else None

    def need_grad(self) -> bool:
        return any(weight.requires_grad for weight in self._found.module.parameters())

    def run(self, tensors: Sequence[Tensor], counts: Tensor) -> Tensor:
        with self._found.stack.only_part(self._found.module, self._part, self._parts):
            return self.interface.run(self._call, tensors, counts)

    def idle(self, empty: Sequence[Tensor]) -> Tensor:
        """No outputs, for a rank that has received no row.

        Few kernels take an empty input, so one row runs and is dropped. The weights then get zeros
        as their gradient, as their slices of the whole stack would.
        """
        counts = torch.zeros(
            1, self.interface.experts // self._parts, dtype=torch.long, device="cpu"
        )
        counts[0, 0] = 1
        # Not zeros, which a normalisation might turn into NaN.
        tensors = [torch.cat([each, each.new_full((1, each.shape[1]), 0.1)]) for each in empty]
        return not_useful(lambda: self.run(tensors, counts))[:0]

    def _call(self, *args: Any) -> Tensor:
        if self._compiled is None:
            return self._forward(*args)
        for tensor in args:
            torch_private.mark_dynamic(tensor, tensor.ndim - 2)
        return self._compiled(self._forward, args)


def call_forward(forward: Forward, args: Sequence[Any]) -> Tensor:
    return forward(*args)

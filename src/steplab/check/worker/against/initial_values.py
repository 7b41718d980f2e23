"""Finds out whether a model's initial weights were drawn at random or copied in.

Two models that draw from one seed start with equal values in the order of their definition,
whatever each weight is for. Only copied values show which weight stands for which.
"""

from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from steplab.check.worker.against.records import ValueSource
from steplab.train.torch_private import OperatorMode, has_own_storage


class InitialValues(OperatorMode):
    """Build the model under this mode."""

    def __init__(self) -> None:
        super().__init__()
        self._sources: WeakKeyDictionary[torch.UntypedStorage, ValueSource] = WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, Tensor) and has_own_storage(result):
            if func is torch.ops.aten.copy_.default:
                self._sources[result.untyped_storage()] = "copied"
            elif torch.Tag.nondeterministic_seeded in func.tags:
                self._sources[result.untyped_storage()] = "drawn"
        return result

    def sources(self, model: nn.Module) -> dict[str, ValueSource]:
        """By the weight's name, for those whose source is known."""
        return {
            name: source
            for name, weight in model.named_parameters()
            if has_own_storage(weight) and (source := self._sources.get(weight.untyped_storage()))
        }

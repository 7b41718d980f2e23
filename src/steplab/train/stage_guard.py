"""Keeps a script from using a model of which this rank has only some stages."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from torch import nn
from torch.utils.hooks import RemovableHandle

from steplab.core.errors import Unsupported


class StageGuard:
    """Raises if the model is called or saved, which would silently use zeros for absent weights."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._hooks: list[RemovableHandle] = []

    def enable(self) -> None:
        self._hooks = [
            self._model.register_forward_pre_hook(_refuse),
            self._model.register_state_dict_pre_hook(_refuse),
        ]

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """The context in which the Trainer itself may use the model."""
        hooks, self._hooks = self._hooks, []
        for hook in hooks:
            hook.remove()
        try:
            yield
        finally:
            if hooks:
                self.enable()


def _refuse(*_: Any) -> NoReturn:
    raise Unsupported(
        "under pp, trainer.model has only this rank's weights, so it cannot be called or saved; "
        "load trainer.state_dict() into a new model, or into a Trainer with mode infer"
    )

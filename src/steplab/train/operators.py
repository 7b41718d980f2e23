"""Looks up ATen operators by name, so that a renamed one fails only the runs that call it."""

from dataclasses import dataclass
from typing import Any, NoReturn

import torch

from steplab.core.errors import Unsupported


def aten_operator(name: str) -> Any:
    """The operator, or if this torch lacks it, a placeholder that raises when it is called."""
    return getattr(torch.ops.aten, name, None) or _MissingOperator(name)


@dataclass(frozen=True)
class _MissingOperator:
    name: str

    @property
    def default(self) -> "_MissingOperator":
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise Unsupported(
            f"this step needs the operator aten.{self.name}, which torch {torch.__version__} "
            "does not have; try another version of torch"
        )

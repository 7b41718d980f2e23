"""A task: a case that has been checked and resolved, and is ready to run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from steplab.core.case import Case
from steplab.core.controls import Controls
from steplab.core.environment import Environment
from steplab.core.errors import CaseFailed
from steplab.run.cases.matrix import Matrix
from steplab.run.policy.pytorch_tolerance import PytorchTolerance

UNBUILT = "this model of PyTorch's suites is not built in steplab's zoo"


@dataclass(frozen=True)
class Task:
    key: str
    """Names the task within a run, so that a resumed run knows it again."""
    request: Case
    case: Case
    """The request with every setup key resolved."""
    baseline: Case | None
    environment: Environment
    failure: CaseFailed | None
    """Set when it is already known that the case cannot run."""
    tolerance: PytorchTolerance
    """What PyTorch's harness would allow this model in this setup."""
    notes: list[str]
    """What a policy changed in the setup."""

    @property
    def cases(self) -> list[Case]:
        return [self.case, self.baseline] if self.baseline else [self.case]


class TargetedCase(NamedTuple):
    """A case as it would be on the machine that it is about."""

    case: Case
    cores: int | None
    """Those of a node there. None if it is this machine."""


Targeting = Callable[[Case, Matrix, Controls], TargetedCase]
"""Raises InputError, or Unsupported for keys that do not go together."""

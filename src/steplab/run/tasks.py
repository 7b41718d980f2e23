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
    """Identifies the task within a run, so that `--resume` can match it to its result."""
    request: Case
    case: Case
    """The request with every setup key resolved."""
    baseline: Case | None
    environment: Environment
    failure: CaseFailed | None
    """Set when it is already known that the case cannot run."""
    tolerance: PytorchTolerance
    """The tolerance that PyTorch's benchmark scripts would use for this model and setup."""
    notes: list[str]
    """What a policy changed in the setup."""

    @property
    def cases(self) -> list[Case]:
        return [self.case, self.baseline] if self.baseline else [self.case]


class TargetedCase(NamedTuple):
    """A case adapted to the hardware that it is predicted for."""

    case: Case
    cores: int | None
    """The cores of one node of that hardware. None means this machine."""


Targeting = Callable[[Case, Matrix, Controls], TargetedCase]
"""Adapts a case to its hardware. Raises InputError, or Unsupported for incompatible keys."""

"""A task: a case that has been checked and resolved, and is ready to run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from steplab.spec.case import Case
from steplab.spec.controls import Controls
from steplab.spec.environment import Environment
from steplab.spec.errors import CaseFailed
from steplab.spec.matrix import Matrix
from steplab.spec.parity import Tolerance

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
    tolerance: Tolerance
    """What PyTorch's harness would allow this model in this setup."""
    notes: list[str]
    """What a policy changed in the setup."""

    @property
    def cases(self) -> list[Case]:
        return [self.case, self.baseline] if self.baseline else [self.case]


class Aim(NamedTuple):
    """A case as it would be on the machine that it is about."""

    case: Case
    cores: int | None
    """Those of a node there. None if it is this machine."""


Aiming = Callable[[Case, Matrix, Controls], Aim]
"""Raises InputError, or Unsupported for keys that do not go together."""

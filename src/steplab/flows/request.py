"""What a case command was asked to do, in the same form from flags and from Python."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steplab.spec.case import Case
from steplab.spec.errors import InputError
from steplab.spec.matrix import Matrix, expand
from steplab.spec.sweep import Sweep, read_sweep
from steplab.store.store import DEFAULT_FOLDER


@dataclass(frozen=True, kw_only=True)
class Request:
    given: Matrix
    """The workloads and keys that were given directly. They override the sweep's."""
    controls: dict[str, Any] = field(default_factory=dict)
    sweep: str | None = None
    objects: Mapping[str, bytes] = field(default_factory=dict)
    """Pickled Workload objects, by the name that their cases carry."""
    store: Path = Path(DEFAULT_FOLDER)
    dry_run: bool = False
    resume: bool = False

    @property
    def names_cases(self) -> bool:
        return bool(self.sweep or self.given.axes)

    def read(self) -> tuple[list[tuple[Case, Matrix]], dict[str, Any]]:
        """The cases, each with the matrix that knows its place, and the controls."""
        sweep = read_sweep(self.sweep) if self.sweep else Sweep()
        matrices = [matrix.overridden(self.given) for matrix in sweep.matrices]
        for number, matrix in enumerate(matrices, 1):
            if "workload" in matrix.axes:
                continue
            if self.sweep:
                raise InputError(f"{self.sweep}: [[matrix]] number {number} names no workload")
            raise InputError("name a workload, such as resnet18 or model.py:workload, or a --sweep")
        return expand(matrices), sweep.controls | self.controls

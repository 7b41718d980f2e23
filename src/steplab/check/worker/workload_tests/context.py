"""What every test of the workload is given."""

from collections.abc import Sequence
from dataclasses import dataclass

from steplab.check.worker.checked_setup import CheckedStep
from steplab.check.worker.inputs import CheckInputs


@dataclass(frozen=True)
class WorkloadTestContext:
    inputs: CheckInputs
    """The workload, the setup and the batches."""
    steps: Sequence[CheckedStep]
    """What the setup computed, up to the first step that left NaN in its weights."""
    fp64_fits: bool
    peak_bytes: int
    """The peak memory of the setup's first step."""

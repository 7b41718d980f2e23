"""What a check's worker measures. The coordinator judges it."""

import msgspec

from steplab.check.findings import CheckFinding
from steplab.core.precisions import PRECISIONS

ROUNDING = {name: traits.rounding for name, traits in PRECISIONS.items()}
"""The largest relative error of one rounding in each precision."""


class Variant(msgspec.Struct, frozen=True, kw_only=True):
    """A change that is made to the checked setup and to the reference alike."""

    no_dropout: bool = False
    frozen_norms: bool = False
    fp64: bool = False
    eval_mode: bool = False
    retry: int = 0
    """Above 0, the weights are moved a little, so that every rounding falls anew."""


class Deviation(msgspec.Struct, frozen=True):
    """How a tensor differs from the reference's, in two parts at right angles."""

    along: float = 0.0
    """In the reference's direction, which is what a wrong factor gives."""
    across: float = 0.0

    @property
    def size(self) -> float:
        return (self.along * self.along + self.across * self.across) ** 0.5


class TensorError(msgspec.Struct, kw_only=True):
    """One tensor in one step. Distances are 2-norms."""

    kind: str
    name: str
    step: int
    elements: int
    scale: float
    """The norm of the reference's tensor."""
    error: Deviation = Deviation()
    """Of the setup that is being checked."""
    noise_runs: list[Deviation] = []
    """Of plain eager runs in the setup's precision: first as it is, then with roundings moved."""
    spread: list[Deviation] = []
    """Of the later ones among those runs, from the first."""
    defect: str | None = None
    """What is wrong beyond any tolerance, such as a gradient that is missing."""
    passes_pytorch: bool = True

    @property
    def module(self) -> str:
        return self.name.rpartition(".")[0]


class CheckTrial(msgspec.Struct, frozen=True, kw_only=True):
    """A few steps of one variant. Within a step, gradients come in the order of backward."""

    measurements: list[TensorError]
    random: bool
    """Whether the model draws from torch's generator."""
    draws_match: bool
    """Whether the setup drew the reference's numbers, by that generator's state or by its loss."""
    replayed: bool
    """Whether the reference could be given the numbers that plain eager drew."""
    repeatable: bool
    """Whether two plain eager runs from the same seeds were identical."""
    plain_finite: bool
    loss_is_fp64: bool


class WorkloadTestResult(msgspec.Struct):
    """The result of one test of the workload itself, for faults that the reference shares."""

    findings: list[CheckFinding] = []
    notes: list[str] = []
    resolution: float = 0.0
    """A smaller error may have escaped this test."""


class ModelFacts(msgspec.Struct, frozen=True, kw_only=True):
    """What there is to know about the model before any trial."""

    reference: str
    micro_batches: int
    has_batch_norm: bool

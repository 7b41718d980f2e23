"""Trials of one case: asking the workers for them, and telling a fault from a chance."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from steplab.flows.check.judge import Verdict, judge
from steplab.launch.local import Team
from steplab.spec.evidence import Audit, Subject, Trial, Variant
from steplab.spec.findings import PRECISION_BIAS
from steplab.spec.parity import Tolerance
from steplab.spec.pipeline import Plan
from steplab.spec.results import Compilation
from steplab.spec.setup import Setup

_EXACT = 1e-12
_GROSS = 0.3
_MOST_TRIALS = 3


@dataclass
class Look:
    """What one variant showed."""

    variant: Variant
    trial: Trial
    verdicts: list[Verdict]
    faults: list[Verdict] = field(default_factory=list)
    """Differences that came back, or are beyond any chance. In the order in which they arose."""
    fluke: Verdict | None = None
    """A gross difference that did not come back."""
    dismissed: list[Verdict] = field(default_factory=list)
    """All differences that did not come back."""
    unmatched: bool = False
    """The setup drew other random numbers than the reference, so this shows nothing."""

    @property
    def differences(self) -> list[Verdict]:
        found = [verdict for verdict in self.verdicts if verdict.excess > 1]
        return [verdict for verdict in found if verdict.is_wrong_factor or not self.factors_only]

    @property
    def factors_only(self) -> bool:
        """A model or a backend may round as fp32 does even in fp64. Its ReLUs then change sides,
        for which an fp64 trial leaves no room, so only a wrong factor counts there."""
        losses = [reading for reading in self.trial.readings if reading.kind == "loss"]
        exact = all(reading.error.size <= _EXACT * reading.scale for reading in losses)
        return self.variant.fp64 and not (exact and self.trial.loss_is_fp64)


class Inquiry:
    """`start` gives prepared workers. It is called again whenever they have been closed."""

    def __init__(
        self, start: Callable[[], tuple[Team, Subject]], setup: Setup, allowed: Sequence[str]
    ) -> None:
        self._start, self._setup, self._allowed = start, setup, allowed
        self.audits: list[Audit] | None = None
        """The tests of the workload itself, which are made once, at the first trial's steps."""
        self._team, self.subject = start()
        self.costs: list[tuple[Compilation | None, int, Plan | None]] = []
        """Each rank's, in the first trial."""

    @property
    def team(self) -> Team:
        if self._team.closed:
            self._team, _ = self._start()
        return self._team

    def close(self) -> None:
        self._team.close()

    def trial(self, variant: Variant, tolerance: Tolerance | None = None) -> Trial:
        self.team.call("train", variant)
        self.costs = self.costs or self.team.call("costs")
        return self.team.call("compare", variant, tolerance)[0]

    def look(self, variant: Variant) -> Look:
        """A difference counts when it comes back with every rounding falling anew. A ReLU that
        changed sides by chance does not; a fault does."""
        looks: list[Look] = []
        seen: Counter[tuple[str, str]] = Counter()
        for reroll in range(_MOST_TRIALS):
            if reroll:  # a fault may belong to a process's first or second call
                self.close()
            look = self._once(replace(variant, reroll=reroll))
            looks.append(look)
            differences = look.differences
            look.faults = [verdict for verdict in differences if self._is_certain(verdict, look)]
            look.unmatched = not look.faults and self._drew_otherwise(look)
            if look.faults or look.unmatched:
                look.faults = look.faults and differences
                return look
            seen.update({_key(verdict) for verdict in differences})
            if again := {key for key, times in seen.items() if times > 1}:
                first = next(
                    each for each in looks if any(_key(v) in again for v in each.differences)
                )
                first.faults = [verdict for verdict in first.differences if _key(verdict) in again]
                return first
            if not differences and (reroll == _MOST_TRIALS - 1 or not _gross(looks)):
                break
        best = min(looks, key=lambda each: len(each.differences))
        best.fluke = _gross(looks) or next(iter(best.differences), None)
        best.dismissed = [verdict for look in looks for verdict in look.differences]
        return best

    def first_wrong_module(self, variant: Variant) -> str | None:
        """The first module whose output differs, if any does."""
        readings = self.team.call("activations", variant)[0]
        verdicts = judge([r for r in readings if r.defect != "missing"], self._setup.precision)
        return next((verdict.reading.module for verdict in verdicts if verdict.excess > 1), None)

    def _once(self, variant: Variant) -> Look:
        trial = self.trial(variant)
        if self.audits is None:
            self.audits = self.team.call("audit", self._allowed)[0]
        precision = "fp32" if variant.fp64 else self._setup.precision
        verdicts = judge(trial.readings, precision, PRECISION_BIAS not in self._allowed)
        if any(verdict.shared for verdict in verdicts):
            trial = self.team.call("compare", variant, None, True)[0]
            verdicts = judge(trial.readings, precision)
        return Look(variant, trial, verdicts)

    def _is_certain(self, verdict: Verdict, look: Look) -> bool:
        """Other random numbers can explain a gradient that is missing, but no NaN."""
        if verdict.defect == "not finite":
            return not look.variant.fp64
        if verdict.shared:  # a router may send no token to an expert in all of a few runs
            return False
        return bool(verdict.defect) and look.trial.repeatable and not self._drew_otherwise(look)

    def _drew_otherwise(self, look: Look) -> bool:
        """Only a compiler may draw its own numbers. Where the loss agrees closely it drew ours,
        and a gradient that differs then is a fault, such as another mask in the backward pass."""
        if not look.trial.random or self._setup.compile == "none" or _agrees(look):
            return False
        loss_differs = any(v.reading.kind == "loss" and v.excess > 1 for v in look.verdicts)
        return not look.trial.draws_match or loss_differs


def _agrees(look: Look) -> bool:
    return all(verdict.excess <= 1 for verdict in look.verdicts)


def _key(verdict: Verdict) -> tuple[str, str]:
    return verdict.reading.kind, verdict.reading.name


def _gross(looks: list[Look]) -> Verdict | None:
    """A difference that is too large for one ReLU to explain."""
    for verdict in (verdict for look in looks for verdict in look.differences):
        if verdict.excess > 10 and verdict.reading.error.size > _GROSS * verdict.reading.scale:
            return verdict
    return None

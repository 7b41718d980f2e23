"""What `compare` found."""

from typing import Any

import msgspec

from steplab.core.result import Range
from steplab.track.changes.result import Explanation, Growth

FAILING = ("slower", "fails", "missing")
_UNCOMPARED = {"skipped", "still fails"}


class ComparedCase(msgspec.Struct, kw_only=True):
    """One case, in the first run and in the second."""

    case: str
    """The workload, with the keys that tell the case from the others."""
    workload: str
    verdict: str = "cannot tell"
    """`faster`, `slower`, `same` or `cannot tell`; else `fails`, `recovers`, `still fails`,
    `passes` (where nothing was timed), `skipped`, `missing`, `removed` or `added`."""
    status_before: str | None = None
    status_after: str | None = None
    before_ms: float | None = None
    after_ms: float | None = None
    ratio: float | None = None
    """The second run's step time over the first's: above 1 is slower."""
    ratio_ci: Range | None = None
    basis: str | None = None
    """What the ratio is of: `time`, `control` (time, net of the machine's speed) or `speedup`."""
    history: int = 0
    """How many other runs showed the drift that the interval allows for. With 0 it is assumed."""
    reason: str | None = None
    operators: list[Growth] = []
    """Those that grew, if it is slower and both runs have a profile."""


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    """It is true only when the command would exit with 0."""

    before: str
    after: str
    """The runs' ids."""
    min_effect: float
    same_hardware: bool
    hardware: tuple[str, str]
    differences: Explanation
    """In commits, packages and settings."""
    cases: list[ComparedCase]
    """Those that both runs have, the worst first."""
    only_before: list[ComparedCase]
    only_after: list[ComparedCase]
    notes: list[str]

    def __bool__(self) -> bool:
        """Runs in which no case could be compared prove nothing, so they are no pass."""
        verdicts = {case.verdict for case in self.cases} - _UNCOMPARED
        return bool(verdicts) and verdicts.isdisjoint(FAILING)

    def to_dict(self) -> dict[str, Any]:
        """The comparison as `--json` prints it."""
        return msgspec.to_builtins(self)

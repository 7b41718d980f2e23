"""The kinds of finding that `check` reports, under the names that its JSON and `--allow` use."""

from typing import Any

import msgspec

from steplab.core import values
from steplab.core.errors import InputError

DIFFERS = "differs-from-reference"
PRECISION_BIAS = "precision-bias"
STALE_CACHE = "stale-autocast-cache"
WRONG_BACKWARD = "wrong-backward"
UNTESTED_BACKWARD = "untested-backward"
SPLIT_CHANGES_GRADIENT = "split-changes-gradient"
UPDATES_LOST = "updates-lost"

ALLOWABLE = (
    PRECISION_BIAS,
    STALE_CACHE,
    WRONG_BACKWARD,
    UNTESTED_BACKWARD,
    SPLIT_CHANGES_GRADIENT,
    UPDATES_LOST,
)
"""The kinds that `--allow` accepts."""


class CheckFinding(msgspec.Struct, frozen=True):
    kind: str
    severity: str
    """An `error` makes the case `wrong`. A `warning` is for behaviour that may be intended."""
    message: str

    def __str__(self) -> str:
        return f"{self.severity} ({self.kind}): {self.message}"


def read_kinds(value: Any) -> tuple[str, ...]:
    """Parses `--allow`, which is a list of kinds or a string of them separated by commas."""
    items = value if isinstance(value, list | tuple | set) else [value]
    words = [word.strip() for item in items for word in str(item).split(",") if word.strip()]
    if DIFFERS in words:
        raise InputError(f"{DIFFERS} cannot be allowed, because the check could then never fail")
    return tuple(sorted(set(map(values.choice(*ALLOWABLE), words))))


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"

"""What `check` can find in a step, by the names that its results and `--allow` use."""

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


class CheckFinding(msgspec.Struct, frozen=True):
    kind: str
    severity: str
    """An `error` makes the case `wrong`. A `warning` is for what may be meant."""
    message: str

    def __str__(self) -> str:
        return f"{self.severity} ({self.kind}): {self.message}"


def read_kinds(value: Any) -> tuple[str, ...]:
    """The value of `allow`: kinds in a list, or separated by commas."""
    items = value if isinstance(value, list | tuple | set) else [value]
    words = [word.strip() for item in items for word in str(item).split(",") if word.strip()]
    if DIFFERS in words:
        raise InputError(f"{DIFFERS} cannot be allowed, as the check could then never fail")
    return tuple(sorted(set(map(values.choice(*ALLOWABLE), words))))


def percent(share: float) -> str:
    return f"{share:.0%}" if share >= 0.1 else f"{100 * share:.2g}%"

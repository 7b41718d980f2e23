"""Reads the store's JSON, which a failing disk or a careless edit may have damaged."""

from collections.abc import Iterable
from typing import TypeVar

import msgspec

from steplab.core.case import Case
from steplab.core.errors import InputError
from steplab.core.result import Result
from steplab.store.points import STATUSES

T = TypeVar("T")
_MOST_NAMED = 3


class DamagedStore(InputError):
    """A part of the store that cannot be read."""


def decoded(text: bytes | str, kind: type[T], what: str) -> T:
    """Raises Damaged."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError, TypeError, RecursionError) as error:
        raise DamagedStore(f"the store's record of {what} is damaged: {error}") from None


def readable(text: bytes | None, kind: type[T]) -> T | None:
    try:
        found = decoded(text or b"", kind, "")
    except DamagedStore:
        return None
    return None if isinstance(found, Result) and found.status not in STATUSES[1:] else found


def stand_in(kind: type[Result], request: Case) -> Result:
    """Takes a damaged result's place, so that it is neither overlooked nor counted as a pass."""
    return kind.of(request, "error", reason="its stored result is damaged")


def damage_notice(parts: Iterable[str]) -> str:
    names = list(parts)
    more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return f"the store is damaged: {', '.join(names[:_MOST_NAMED])}{more} cannot be read"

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
    """Decodes a record. Raises DamagedStore, which names it as `what`."""
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, UnicodeError, TypeError, RecursionError) as error:
        raise DamagedStore(f"the store's record of {what} is damaged: {error}") from None


def readable(text: bytes | None, kind: type[T]) -> T | None:
    """The decoded record, or None if it is damaged."""
    try:
        found = decoded(text or b"", kind, "")
    except DamagedStore:
        return None
    return None if isinstance(found, Result) and found.status not in STATUSES[1:] else found


def placeholder_result(kind: type[Result], request: Case) -> Result:
    """An `error` to show for a damaged result, so that it is neither overlooked nor passed."""
    return kind.of(request, "error", reason="its stored result is damaged")


def damage_notice(parts: Iterable[str]) -> str:
    names = list(parts)
    more = f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)
    return f"the store is damaged: {', '.join(names[:_MOST_NAMED])}{more} cannot be read"

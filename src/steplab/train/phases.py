"""Annotates the phases of a step in a profiler trace. It is off unless a caller turns it on."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

from torch.profiler import record_function

_UNMARKED = nullcontext()
_marking = False
_watched: list[str] | None = None


def phase(name: Literal["data", "forward", "backward", "optimizer"]) -> AbstractContextManager[Any]:
    """The context for one phase. Annotations cost microseconds, so timed steps get none."""
    if _watched is not None:
        return _listed(name, _watched)
    return record_function(f"steplab::{name}") if _marking else _UNMARKED


@contextmanager
def marking() -> Iterator[None]:
    """Turns profiler annotations on for the steps that run inside."""
    global _marking
    before, _marking = _marking, True
    try:
        yield
    finally:
        _marking = before


@contextmanager
def watching() -> Iterator[list[str]]:
    """Yields a list that always holds the phases that the running step is in."""
    global _watched
    before, _watched = _watched, []
    try:
        yield _watched
    finally:
        _watched = before


@contextmanager
def _listed(name: str, names: list[str]) -> Iterator[None]:
    names.append(name)
    try:
        yield
    finally:
        names.pop()

"""Names the phases of a step in a profiler's trace. Unless asked to, it does nothing."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Literal

from torch.profiler import record_function

_UNMARKED = nullcontext()
_marking = False


def phase(name: Literal["data", "forward", "backward", "optimizer"]) -> AbstractContextManager[Any]:
    """An annotation takes microseconds even when no profiler runs, so a timed step gets none."""
    return record_function(f"steplab::{name}") if _marking else _UNMARKED


@contextmanager
def marking() -> Iterator[None]:
    """Steps that are taken inside have their phases annotated."""
    global _marking
    before, _marking = _marking, True
    try:
        yield
    finally:
        _marking = before

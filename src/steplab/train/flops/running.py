"""Lets the step's own code tell a running count what the operators alone do not show."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

from steplab.train.flops.calls import NONE
from steplab.train.flops.tally import FlopTally

_tally: FlopTally | None = None


@contextmanager
def counting_into(tally: FlopTally) -> Iterator[None]:
    global _tally
    before, _tally = _tally, tally
    try:
        yield
    finally:
        _tally = before


def not_useful(work: Callable[[], Tensor]) -> Tensor:
    """Runs work that the unsplit model does not do. Neither it nor its backward pass counts."""
    if _tally is None:
        return work()
    with _tally.collecting() as calls:
        result = work()
    for call in calls:
        call.share = NONE
    return result


def every_expert_on(rows: Tensor, experts: int, work: Callable[[], Tensor]) -> Tensor:
    """Runs work that applies every expert to every token, partly on other ranks. Only the share of
    the experts that a router has chosen counts."""
    if _tally is None:
        return work()
    with _tally.collecting() as calls:
        result = work()
    _tally.experts.see_all_experts(rows, experts, result, calls)
    return result

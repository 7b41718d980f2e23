"""The pipeline schedules and their properties, which the planners and the runtime both read."""

from typing import NamedTuple


class Schedule(NamedTuple):
    fewest_loops: int = 1
    """The default number of stages on each rank."""
    may_loop: bool = True
    """Whether a rank may hold several stages."""
    forwards_first: bool = False
    """Every forward runs before the first backward, so all activations are held at once."""
    splits_backward: bool = False
    """Weight gradients are deferred, to fill time in which a rank would otherwise be idle."""

    @property
    def is_plain(self) -> bool:
        return not (self.forwards_first or self.splits_backward)


SCHEDULES = {
    "1f1b": Schedule(may_loop=False),
    "interleaved": Schedule(fewest_loops=2),
    "gpipe": Schedule(forwards_first=True),
    "zero-bubble": Schedule(splits_backward=True),
}
"""The values of the setup key `schedule`, the simplest first."""


def plain_schedule(looped: bool) -> str:
    """The schedule that alternates forward passes with unsplit backward passes."""
    return "interleaved" if looped else "1f1b"

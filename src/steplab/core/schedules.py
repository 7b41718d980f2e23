"""The pipeline schedules, by their traits. The planners and the runner go by these."""

from typing import NamedTuple


class Schedule(NamedTuple):
    fewest_loops: int = 1
    """Stages on each rank, unless the user says how many."""
    may_loop: bool = True
    """Whether a rank may hold several stages."""
    forwards_first: bool = False
    """Every forward runs before the first backward, so all activations are held at once."""
    splits_backward: bool = False
    """Weight gradients are put off, to fill the time in which a rank would wait."""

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
    """The one that alternates forwards with whole backwards."""
    return "interleaved" if looped else "1f1b"

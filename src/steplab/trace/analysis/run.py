"""Analyses traces one at a time, then compares the ranks."""

from collections.abc import Iterable

from steplab.spec.traces import Analysis, Peaks
from steplab.trace.events import Trace


def analyse(
    traces: Iterable[Trace],
    steps: range | None = None,
    peaks: Peaks | None = None,
    timeline: bool = False,
) -> Analysis:
    """Only a summary of each trace is kept, so pass a generator. Raises InputError.

    `steps` are the numbers of ProfilerStep#N that tables and findings cover: by default all,
    and with WHOLE_FILE (an empty range) the whole file. `peaks` replaces the datasheet's.
    `timeline` fills each rank's `lanes`.
    """
    raise NotImplementedError

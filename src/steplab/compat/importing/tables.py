"""Imported runs, for the terminal."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from steplab.compat.importing.result import ImportedRun
from steplab.ui.layout import Column, paragraph, table
from steplab.ui.numbers import plural
from steplab.ui.runs import tally

_MAX_RUNS_SHOWN = 10


def lines(done: Sequence[ImportedRun], width: int) -> Iterator[Text]:
    shown, added = done[-_MAX_RUNS_SHOWN:], sum(each.added for each in done)
    columns = [
        Column("command", [each.command for each in shown], left=True),
        Column("cases", [tally(each.statuses) for each in shown], left=True),
    ]
    yield from table([Column("run", [each.run for each in shown], left=True)], columns, width)
    if len(shown) < len(done):
        yield Text(f"and {len(done) - len(shown):,} earlier runs", "dim")
    machines = ", ".join(dict.fromkeys(each.machine for each in done))
    old = f"; skipped {len(done) - added:,} already in the store" * (added < len(done))
    yield paragraph(f"Added {plural(added, 'run')} from {machines}{old}.", width)
    yield paragraph(
        "steplab did not check them: each pass or failure is the other tool's.", width, "dim"
    )

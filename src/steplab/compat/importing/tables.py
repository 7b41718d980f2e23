"""Imported runs, for the terminal."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from steplab.compat.importing.result import ImportedRun
from steplab.ui.layout import Column, paragraph, table
from steplab.ui.numbers import plural
from steplab.ui.runs import tally

_MOST_RUNS = 10


def lines(done: Sequence[ImportedRun], width: int) -> Iterator[Text]:
    shown, added = done[-_MOST_RUNS:], sum(each.added for each in done)
    columns = [
        Column("command", [each.command for each in shown], left=True),
        Column("cases", [tally(each.statuses) for each in shown], left=True),
    ]
    yield from table([Column("run", [each.run for each in shown], left=True)], columns, width)
    if len(shown) < len(done):
        yield Text(f"and {len(done) - len(shown):,} earlier", "dim")
    machines = ", ".join(dict.fromkeys(each.machine for each in done))
    old = f"; the store had {len(done) - added:,} already" * (added < len(done))
    yield paragraph(f"Added {plural(added, 'run')} of {machines}{old}.", width)
    yield paragraph("steplab did not check them: any verdict is the other tool's.", width, "dim")

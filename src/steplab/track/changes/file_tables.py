"""Prints the steps and drifts found in a CSV file."""

from collections.abc import Iterator, Sequence

from rich.text import Text

from steplab.track.changes.in_file import SeriesChange
from steplab.track.changes.series_file import MeasuredSeries
from steplab.ui.layout import Column, table
from steplab.ui.numbers import plural


def lines(
    measured: Sequence[MeasuredSeries], found: Sequence[SeriesChange], width: int
) -> Iterator[Text]:
    if found:
        columns = [
            Column("index", [str(each.index) for each in found]),
            Column("from", [each.time for each in found], left=True),
            Column("before", [f"{each.before:.5g}" for each in found]),
            Column("after", [f"{each.after:.5g}" for each in found]),
            Column("change", ["" if c.change is None else f"{c.change:+.1%}" for c in found]),
            Column("kind", [each.kind for each in found], left=True),
        ]
        if any(each.end_time for each in found):
            columns.append(Column("drift", [_span(each) for each in found], left=True))
        yield from table([Column("series", [c.series for c in found], left=True)], columns, width)
    rows = plural(sum(len(series.values) for series in measured), "row")
    count = plural(len(found), "change") if found else "No change"
    yield Text(f"{count} in {len(measured):,} series with {rows} in total.", "dim")


def _span(change: SeriesChange) -> str:
    if change.end_index is None:
        return ""
    return f"{plural(change.end_index - change.index + 1, 'row')}, to {change.end_time}"

"""The tables of a diff between two traces."""

from collections.abc import Iterator

from steplab.trace.result import Diff, TimeChange
from steplab.trace.views.tables import part_name, signed, time
from steplab.ui.html.table import DisplayColumn, DisplayTable


def diff_tables(diff: Diff, top: int) -> Iterator[DisplayTable]:
    yield _changes("What explains the change", "part", diff.parts, top)
    yield _changes("By kernel", "kernel", diff.kernels, top)
    yield _changes("By phase, on the host", "phase", diff.phases, top)


def _changes(title: str, noun: str, changes: list[TimeChange], top: int) -> DisplayTable:
    top += len(changes) == top + 1  # show a single remaining row, not "(1 more)"
    rows, rest = changes[:top], changes[top:]
    names = [part_name(row.name) if row.kind == "idle" else row.name for row in rows]

    def of(field: str) -> list[float]:
        remainder = [sum(getattr(row, field) for row in rest)] * bool(rest)
        return [getattr(row, field) for row in rows] + remainder

    fields = [
        DisplayColumn(noun, names + [f"({len(rest):,} more)"] * bool(rest), is_text=True),
        DisplayColumn("other trace", of("before_us"), time),
        DisplayColumn("this trace", of("after_us"), time),
        DisplayColumn("change", of("change_us"), signed),
    ]
    return DisplayTable(title, fields)

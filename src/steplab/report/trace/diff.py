"""The tables of a diff between two traces."""

from collections.abc import Iterator

from steplab.report.html.table import Field, Table
from steplab.report.trace.tables import part_name, signed, time
from steplab.spec.traces import Change, Diff


def diff_tables(diff: Diff, top: int) -> Iterator[Table]:
    yield _changes("What explains the change", "part", diff.parts, top)
    yield _changes("By kernel", "kernel", diff.kernels, top)
    yield _changes("By phase, on the host", "phase", diff.phases, top)


def _changes(title: str, noun: str, changes: list[Change], top: int) -> Table:
    top += len(changes) == top + 1  # a row that sums one other would hide its name for nothing
    rows, rest = changes[:top], changes[top:]
    names = [part_name(row.name) if row.kind == "idle" else row.name for row in rows]

    def of(field: str) -> list[float]:
        remainder = [sum(getattr(row, field) for row in rest)] * bool(rest)
        return [getattr(row, field) for row in rows] + remainder

    fields = [
        Field(noun, names + [f"({len(rest):,} more)"] * bool(rest), is_text=True),
        Field("other", of("before_us"), time),
        Field("this", of("after_us"), time),
        Field("change", of("change_us"), signed),
    ]
    return Table(title, fields)

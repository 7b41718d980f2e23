"""A comparison of two runs, for the terminal."""

from collections import Counter
from collections.abc import Iterator, Mapping

from rich.text import Text

from steplab.track.compare.result import ComparedCase, Comparison
from steplab.ui.layout import Column, paragraph, table
from steplab.ui.numbers import duration, milliseconds, plural, times
from steplab.ui.runs import tally

_MOST_COMMITS = 10
_BASES = {
    "control": "control: step times are corrected for the machine's speed on each night.",
    "speedup": "speedup: the ratio compares each run's speed-up over the case's baseline.",
}


def lines(found: Comparison, width: int) -> Iterator[Text]:
    yield paragraph(f"Run {found.after} against {found.before}", width, "bold")
    if not found.same_hardware:
        then, now = found.hardware
        memory = " (their memory differs)" * (then == now)
        text = f"Different hardware, so a change in time may not come from the code: {then}, "
        yield paragraph(f"{text}then {now}{memory}.", width, "yellow")
    yield from (paragraph(text, width, "dim") for text in _differences(found))
    cases = [*found.cases, *found.only_before, *found.only_after]
    if cases:
        yield Text()
        yield from table(
            [Column("case", [c.case for c in cases], left=True)], _columns(cases), width
        )
    yield Text()
    yield from (paragraph(text, width) for text in _remarks(found, cases))
    yield from (paragraph(text, width, "dim") for text in _legend(found))
    counts = tally(Counter(case.verdict for case in cases))
    yield paragraph(f"{counts or 'No results'}.", width, "bold")


def _columns(cases: list[ComparedCase]) -> list[Column]:
    def side(status: str | None, step_ms: float | None) -> str:
        return milliseconds(step_ms) if step_ms and status == "ok" else status or ""

    def ratio(case: ComparedCase) -> str:
        if case.ratio is None or case.ratio_ci is None:
            return ""
        return times(case.ratio, case.ratio_ci, digits=3)

    return [
        Column("verdict", [case.verdict for case in cases], left=True),
        Column("time ratio", [ratio(case) for case in cases]),
        Column("before", [side(case.status_before, case.before_ms) for case in cases]),
        Column("after", [side(case.status_after, case.after_ms) for case in cases]),
        Column("basis", [(c.basis or "") * (c.basis in _BASES) for c in cases], left=True),
    ]


def _differences(found: Comparison) -> Iterator[str]:
    between = found.differences
    before, after = (
        str(each)[:10].lower() for each in (between.commit_before, between.commit_after)
    )
    if before != after:
        count = f" ({plural(between.commit_count, 'commit')})" if between.commit_count else ""
        yield f"commit: {before} -> {after}{count}"
        yield from (f"  {each.id[:10]} {each.subject}" for each in between.commits[:_MOST_COMMITS])
    for title, changed in (("versions", between.versions), ("settings", between.flags)):
        if changed:
            yield f"{title}: {_pairs(changed)}"
    yield from between.notes


def _pairs(changed: Mapping[str, tuple[str | None, str | None]]) -> str:
    return ", ".join(f"{k} {old or 'none'} -> {new or 'none'}" for k, (old, new) in changed.items())


def _remarks(found: Comparison, cases: list[ComparedCase]) -> Iterator[str]:
    for case in cases:
        if case.reason and (found.same_hardware or case.ratio is None):
            yield f"{case.case}: {case.reason}"
        if case.operators:
            grown = (f"{op.name} +{duration(op.change_us / 1e6)}" for op in case.operators)
            yield f"{case.case} grew in {', '.join(grown)}"
    yield from (f"note: {note}" for note in found.notes)


def _legend(found: Comparison) -> Iterator[str]:
    bases = {case.basis for case in found.cases if case.basis}
    if bases:
        least = f"{found.min_effect * 100:g}%"
        yield f"Intervals allow for run-to-run variation. `same` means it is all within ±{least}."
    yield from (text for basis, text in _BASES.items() if basis in bases)

"""What `bisect` found, for the terminal."""

from collections.abc import Iterator

from rich.text import Text

from steplab.track.bisect.result import Bisection
from steplab.ui.layout import paragraph

_WORDS = {"slow": "made it slow", "wrong": "made it wrong", "fail": "made it fail"}
_MOST_LISTED = 20


def lines(result: Bisection, width: int) -> Iterator[Text]:
    what = _WORDS.get(result.symptom or "")
    if found := result.first_bad:
        yield paragraph(f"{result.workload}: commit {found.id} {what}.", width, "bold")
        facts = [
            found.subject,
            f"{found.author}, {found.date[:10]}",
            _shortened(result.files, ", "),
        ]
        yield from (paragraph(f"  {fact}", width) for fact in facts if fact)
    elif result.candidates:
        count = len(result.candidates)
        head = f"{result.workload}: one of these {count} commits {what}; some could not be tested."
        yield paragraph(head, width, "bold")
        yield paragraph(_shortened([f"  {each}" for each in result.candidates], "\n"), width)
    else:
        yield paragraph(f"{result.workload}: no first bad commit was found.", width, "bold")
    yield Text()
    yield paragraph(f"It takes {result.reason}." if result.ratio else f"{result.reason}", width)
    skipped = {each.commit: each.reason for each in result.tested if each.verdict == "skip"}
    if result.status == "range":
        reasons = [
            f"skipped {c.id[:10]}: {skipped[c.id]}" for c in result.candidates if c.id in skipped
        ]
        yield paragraph(_shortened(reasons, "\n"), width, "dim")
    yield from (paragraph(f"note: {note}", width, "dim") for note in result.notes)


def _shortened(items: list[str], between: str) -> str:
    more = [f"and {len(items) - _MOST_LISTED} more"] * (len(items) > _MOST_LISTED)
    return between.join([*items[:_MOST_LISTED], *more])

"""The verdicts of `check --expect`, for the terminal."""

from collections import Counter
from collections.abc import Iterator

from rich.text import Text

from steplab.compat.expected.result import ExpectedComparison
from steplab.ui.layout import Column, paragraph, table
from steplab.ui.runs import tally

_ONLY_COUNTED = {"same": "as expected", "left_out": "left out", "not_built": "not in the zoo"}


def lines(verdicts: ExpectedComparison, width: int) -> Iterator[Text]:
    yield Text()
    if shown := [model for model in verdicts.models if model.verdict not in _ONLY_COUNTED]:
        breaks = [_change(m.expected_graph_breaks, m.graph_breaks) for m in shown]
        columns = [
            Column("verdict", [model.verdict for model in shown], left=True),
            Column("accuracy", [_change(m.expected_status, m.status) for m in shown], left=True),
            Column("breaks", breaks, left=True),
        ]
        yield from table([Column("model", [m.name for m in shown], left=True)], columns, width)
    yield paragraph(_summary(verdicts), width)


def _change(expected: object, actual: object) -> str:
    if expected is None or actual is None or expected == actual:
        return "" if actual is None else str(actual)
    return f"{expected} -> {actual}"


def _summary(verdicts: ExpectedComparison) -> str:
    models = verdicts.models
    counts = tally(Counter(_ONLY_COUNTED.get(model.verdict, model.verdict) for model in models))
    summary = f"Compared with {verdicts.file}: {counts or 'no models'}."
    counted = (model.expected_graph_breaks is not None for model in models)
    if any(counted) and all(model.graph_breaks is None for model in models):
        summary += " Graph breaks were not compared, since nothing was compiled."
    if verdicts.updated:
        return f"{summary} The file is updated."
    if any(model.fails and model.verdict != "missing" for model in models):
        summary += " To accept these results, add --update-expect."
    if any(model.verdict == "missing" for model in models):
        summary += " To ignore a missing model, --exclude it or delete its row."
    return summary

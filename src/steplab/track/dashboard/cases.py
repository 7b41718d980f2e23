"""A run's cases, as the report names them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from steplab.bench import with_scaling
from steplab.core.case import Case
from steplab.core.result import Result
from steplab.store.store import Store, StoredRun
from steplab.track.dashboard.content import case_link, tone_of
from steplab.track.dashboard.history_view import HistoryView
from steplab.ui.cases import flat_keys, show, varying_keys
from steplab.ui.html.table import DisplayColumn

_ALWAYS_TELLING = ("compile", "precision", "hardware")
_MOST_KEYS = 3  # beyond which a label leaves out what it can, and still tell its case apart
_FINE = ("loops", "loop_batch", "prefetch", "cuts")
_USUAL = {"accum": 1, "dp": 1, "pp": 1, "shard": "none"}


@dataclass(frozen=True)
class ReportCase:
    place: int
    label: str
    request: Case
    result: Result
    row: int | None
    """In the history, if the run has one."""


def shown_cases(store: Store, run: StoredRun, past: HistoryView | None) -> list[ReportCase]:
    records = with_scaling(store.records(run))
    query = "SELECT key, position FROM cases JOIN runs ON run = number WHERE id = ?"
    positions = dict(store.database.rows(query, run.id))
    row_at = {int(past.history.position[row, -1]): row for row in past.rows} if past else {}
    own_labels, cases = _labels([record.result for record in records]), []
    for place, (record, label) in enumerate(zip(records, own_labels, strict=True)):
        row = row_at.get(positions[record.key])
        if past and row is not None and run.command == "nightly":
            label = past.history.cases[row].label  # as `steplab changes` names it
        cases.append(ReportCase(place, label, record.request, record.result, row))
    return cases


def _labels(results: Sequence[Result]) -> list[str]:
    """The workload, with the keys that tell a case from the workload's others."""
    keys = [flat_keys(result) for result in results]
    siblings = defaultdict(list)
    for result, own in zip(results, keys, strict=True):
        siblings[result.workload].append(own)
    general = [key for key in varying_keys(keys) if key in _ALWAYS_TELLING] if keys else []
    telling = {name: dict.fromkeys(general + varying_keys(own)) for name, own in siblings.items()}

    def label(workload: str, own: dict[str, object], brief: bool) -> str:
        said = [key for key in telling[workload] if own.get(key) is not None]
        said = [key for key in said if key != "global_batch" or len(said) == 1]
        if brief and len(said) > _MOST_KEYS:
            said = [key for key in said if key not in _FINE and own[key] != _USUAL.get(key)]
        return " ".join([workload, *(f"{k.removeprefix('arg.')}={show(own[k])}" for k in said)])

    named = [(result.workload, own) for result, own in zip(results, keys, strict=True)]
    counts = Counter(label(*each, brief=True) for each in named)
    return [label(*each, brief=counts[label(*each, brief=True)] == 1) for each in named]


def case_field(labels: Sequence[str], places: Sequence[int | None]) -> DisplayColumn:
    return DisplayColumn("case", labels, is_text=True, links=[case_link(place) for place in places])


def status_field(statuses: Sequence[str]) -> DisplayColumn:
    return DisplayColumn(
        "status", statuses, is_text=True, tones=[tone_of(each) for each in statuses]
    )


def day(started: str) -> str:
    moment = datetime.fromisoformat(started)
    return f"{moment.day} {moment:%b %Y}"


def seconds(value: float) -> str:
    """For compile times, which read badly in a column of mixed units."""
    return f"{value:,.1f} s" if value >= 1 else f"{value:.2f} s"


def percent_change(ratio: float) -> str:
    return "0.0%" if abs(ratio - 1) < 0.0005 else f"{ratio - 1:+.1%}".replace("-", "−")

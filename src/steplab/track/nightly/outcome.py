"""What a stored night comes to."""

from collections.abc import Callable
from typing import Any

import msgspec

from steplab.core.errors import InputError
from steplab.run.cases.night_options import NightOptions
from steplab.store.nights import Build
from steplab.store.store import Store
from steplab.track.changes.result import HistoryChange
from steplab.track.history.changes import changes
from steplab.track.history.series import History, load_history
from steplab.track.history.summaries import ModelWarning, NightSummary, summaries, warnings
from steplab.track.nightly.result import NightlyResult

_NEWS_NIGHTS = 3  # the detector's delay


class NightOutcome(msgspec.Struct, frozen=True, kw_only=True):
    """It is true only when the command would exit with 0."""

    run: str | None
    """None for a dry run."""
    passed: bool = True
    results: list[NightlyResult]
    summaries: list[NightSummary] = []
    warnings: list[ModelWarning] = []
    changes: list[HistoryChange] = []
    """Of tonight's cases: what is open, and what is new."""
    build: Build | None = None
    report: str | None = None
    """The page's path."""

    def __bool__(self) -> bool:
        return self.passed

    def to_dict(self) -> dict[str, Any]:
        """The night as `--json` prints it."""
        return msgspec.to_builtins(self)


def conclude(
    store: Store, run: str, options: NightOptions, notice: Callable[[str], None]
) -> NightOutcome:
    history = load_history(store, run)
    found = changes(store, history, options.min_effect, never_passed=True)
    own = [change for change in found if _concerns_tonight(history, change)]
    records = store.records(store.run(run))
    return NightOutcome(
        run=run,
        passed=bool(history.ran[:, -1].any()) and not any(change.failing for change in own),
        results=[each.result for each in records if isinstance(each.result, NightlyResult)],
        summaries=summaries(history),
        warnings=warnings(history),
        changes=own,
        build=history.nights[-1].info.build,
        report=_report(store, run, notice) if options.report else None,
    )


def _concerns_tonight(history: History, change: HistoryChange) -> bool:
    if change.index == len(history.nights) - 1:
        return True
    since = int(history.ran[change.case, change.last_index :].sum())
    is_news = change.metric != "status" and since <= _NEWS_NIGHTS
    return bool(history.ran[change.case, -1]) and (change.open or is_news)


def _report(store: Store, run: str, notice: Callable[[str], None]) -> str | None:
    from steplab.track.dashboard import write_report

    try:
        return str(write_report(store, run))
    except InputError as error:  # the night is stored, and its verdict stands
        notice(f"there is no report: {error}")
        return None

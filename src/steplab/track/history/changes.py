"""What changed in a history: shifts, drifts, and cases that fail, recover or vanish."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steplab.store.store import Store
from steplab.track.changes.detection import MIN_EFFECT
from steplab.track.changes.result import Explanation, HistoryChange
from steplab.track.history import acknowledgements
from steplab.track.history.drifts import TrackedDrift, apart, drifts_of
from steplab.track.history.explain import ChangeExplainer, results_at
from steplab.track.history.levels import LevelChange, Series, series_of, steps_of
from steplab.track.history.series import CACHES, STATUSES, History
from steplab.track.history.statuses import StatusChange, turns

_NAMES = {"time": "step time", "speedup": "speed-up", "memory": "memory", "compile": "compile time"}
_PROFILES = 3


def changes(
    store: Store,
    history: History,
    min_effect: float = MIN_EFFECT,
    repository: Path | None = None,
    never_passed: bool = False,
) -> list[HistoryChange]:
    """Every change of the history: those that fail the job first, then the latest first.

    `never_passed` adds a failure for each case that has failed ever since its first night.
    """
    happened = list(turns(history))
    gone = {turn.case for turn in happened if turn.kind == "vanishes" and turn.lasts}
    writer = _ChangeBuilder(store, history, ChangeExplainer(store, history, repository), gone)
    found = [
        writer.turn(turn)
        for turn in happened
        if turn.previous is not None or (never_passed and turn.lasts and history.kind != "bench")
    ]
    found += _of_figures(history, writer, min_effect)
    found = acknowledgements.applied(store, history, found)
    return sorted(found, key=lambda c: (not c.failing, -c.index, c.series, c.metric != "time"))


def _of_figures(
    history: History, writer: "_ChangeBuilder", min_effect: float
) -> Iterator[HistoryChange]:
    for case in range(len(history.cases)):
        for series in series_of(history, case):
            steps = steps_of(history, series, min_effect)
            drifts = list(drifts_of(series, steps, min_effect))
            yield from (writer.drift(series, drift) for drift in drifts)
            for step in apart(series, steps, drifts, min_effect):
                if step.confirmed is not False:
                    yield writer.step(series, step)


def _in_words(series: Series, ratio: float) -> str:
    name = f"{CACHES[series.cache]} {_NAMES[series.metric]}".strip()
    return f"{name} {ratio - 1:+.1%}" if ratio < 2 else f"{name} × {ratio:.1f}"


class _ChangeBuilder:
    def __init__(
        self, store: Store, history: History, explainer: ChangeExplainer, gone: set[int]
    ) -> None:
        self._store, self._history, self._explainer, self._gone = store, history, explainer, gone

    def step(self, series: Series, step: LevelChange) -> HistoryChange:
        worse, ratio = step.effect > 0, math.exp(step.effect * series.sign)
        before = series.columns[max(step.start, step.split - _PROFILES) : step.split].tolist()
        after = series.columns[step.split : min(step.end, step.split + _PROFILES)].tolist()
        unsettled = step.known and not step.confirmed
        return self._change(
            series.case,
            before[-1],
            after[0],
            worse and not step.fixed,
            kind="regression" if worse else "improvement",
            metric=series.metric,
            before=series.level(step.start, step.split),
            after=series.level(step.split, step.end),
            ratio=ratio,
            confirmed=step.confirmed,
            reason="measuring it again gave too few figures, so it stands" if unsettled else None,
            text=_in_words(series, ratio),
            explanation=self._explain(series, before, after) if worse else None,
        )

    def drift(self, series: Series, drift: TrackedDrift) -> HistoryChange:
        trend, columns = drift.trend, series.columns.tolist()
        worse, ratio = trend.size > 0, math.exp(trend.size * series.sign)
        before = columns[max(0, trend.start + 1 - _PROFILES) : trend.start + 1]
        after = columns[trend.end : trend.end + _PROFILES]
        last = self._history.nights[after[0]]
        return self._change(
            series.case,
            before[-1],
            columns[trend.start + 1],
            worse and not drift.fixed,
            kind="regression" if worse else "improvement",
            metric=series.metric,
            end_index=after[0],
            end_run=last.run,
            end_time=last.started,
            before=drift.before,
            after=drift.after,
            ratio=ratio,
            text=f"{_in_words(series, ratio)} in a drift over {trend.end - trend.start} runs",
            explanation=self._explain(series, before, after) if worse else None,
        )

    def _explain(self, series: Series, before: list[int], after: list[int]) -> Explanation:
        timed = series.metric in ("time", "speedup")
        return self._explainer.explain(series.case, before, after, timed)

    def turn(self, turn: StatusChange) -> HistoryChange:
        history, fails = self._history, turn.kind == "fails"
        then = None if turn.previous is None else STATUSES[history.status[turn.case, turn.previous]]
        now = STATUSES[history.status[turn.case, turn.column]] or None
        said = results_at(self._store, history, turn.case, [turn.column] if now else [])
        retest = history.retests.get((turn.case, "status"), {}).get(turn.column)
        explanation = None
        if fails and turn.previous is not None:
            explanation = self._explainer.explain(turn.case, [turn.previous], [turn.column], False)
        return self._change(
            turn.case,
            turn.previous,
            turn.column,
            fails and turn.lasts,
            kind=turn.kind,
            metric="status",
            status_before=then,
            status_after=now,
            reason=said[0].reason if said else None,
            confirmed=retest.confirmed if retest and fails else None,
            text=f"{now or 'no longer run'}, was {then}" if then else f"{now} from the start",
            explanation=explanation,
        )

    def _change(
        self, case: int, previous: int | None, column: int, unfixed: bool, **fields: Any
    ) -> HistoryChange:
        history = self._history
        night, tracked = history.nights[column], history.cases[case]
        is_open = unfixed and case not in self._gone
        return HistoryChange(
            id=acknowledgements.change_id(history, case, column),
            series=tracked.label,
            workload=tracked.subject.workload,
            case=case,
            index=column,
            run=night.run,
            time=night.started,
            previous_run=None if previous is None else history.nights[previous].run,
            nights=max(1, int(history.ran[case, column:].sum())),
            open=is_open,
            failing=is_open,
            **fields,
        )

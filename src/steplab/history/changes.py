"""What changed in a history: shifts of its figures, and cases that fail, recover or vanish."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from steplab.history import acknowledgements
from steplab.history.detection import MIN_EFFECT
from steplab.history.explain import Explainer, results_at
from steplab.history.levels import Series, Step, series_of, steps_of
from steplab.history.series import CACHES, STATUSES, History
from steplab.history.statuses import Turn, turns
from steplab.spec.changes import Change
from steplab.store.store import Store

_NAMES = {"time": "step time", "speedup": "speed-up", "memory": "memory", "compile": "compile time"}
_PROFILES = 3


def changes(
    store: Store,
    history: History,
    min_effect: float = MIN_EFFECT,
    repository: Path | None = None,
    never_passed: bool = False,
) -> list[Change]:
    """Every change of the history: those that fail the job first, then the latest first.

    `never_passed` adds a failure for each case that has failed ever since its first night.
    """
    happened = list(turns(history))
    gone = {turn.case for turn in happened if turn.kind == "vanishes" and turn.lasts}
    writer = _Writer(store, history, Explainer(store, history, repository), gone)
    found = [
        writer.turn(turn)
        for turn in happened
        if turn.previous is not None or (never_passed and turn.lasts and history.kind != "bench")
    ]
    found += [writer.step(series, step) for series, step in _steps(history, min_effect)]
    found = acknowledgements.applied(store, history, found)
    return sorted(found, key=lambda c: (not c.failing, -c.index, c.series, c.metric != "time"))


def _steps(history: History, min_effect: float) -> Iterator[tuple[Series, Step]]:
    for case in range(len(history.cases)):
        for series in series_of(history, case):
            for step in steps_of(history, series, min_effect):
                if step.confirmed is not False:
                    yield series, step


class _Writer:
    def __init__(
        self, store: Store, history: History, explainer: Explainer, gone: set[int]
    ) -> None:
        self._store, self._history, self._explainer, self._gone = store, history, explainer, gone

    def step(self, series: Series, step: Step) -> Change:
        worse, ratio = step.effect > 0, math.exp(step.effect * series.sign)
        before = series.columns[max(step.start, step.split - _PROFILES) : step.split].tolist()
        after = series.columns[step.split : min(step.end, step.split + _PROFILES)].tolist()
        timed = series.metric in ("time", "speedup")
        name = f"{CACHES[series.cache]} {_NAMES[series.metric]}".strip()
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
            text=f"{name} {ratio - 1:+.1%}" if ratio < 2 else f"{name} × {ratio:.1f}",
            explanation=self._explainer.explain(series.case, before, after, timed)
            if worse
            else None,
        )

    def turn(self, turn: Turn) -> Change:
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
    ) -> Change:
        history = self._history
        night, tracked = history.nights[column], history.cases[case]
        is_open = unfixed and case not in self._gone
        return Change(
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

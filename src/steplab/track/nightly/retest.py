"""Measures again, in new processes, each case that looks worse tonight than it was."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from steplab.core.environment import Environment
from steplab.run.tasks import Task
from steplab.store.store import Store
from steplab.track.history.changes import changes
from steplab.track.history.series import OK, History, load_history
from steplab.track.nightly.alarms import Alarm, RetestEvidence, fresh_alarms
from steplab.track.nightly.result import NightlyResult, Retest

Measure = Callable[[Task, int], NightlyResult]
"""Runs a task for the n-th time."""
_REPEATS = 2


def retest(
    store: Store,
    run: str,
    tasks: Sequence[Task],
    measure: Measure,
    min_effect: float,
    notice: Callable[[str], None],
) -> None:
    """Replaces those cases' results. It comes last, so that a passing disturbance has passed."""
    by_key, keys = {task.key: task for task in tasks}, store.keys(run)

    def tonight(history: History, case: int) -> tuple[Task, NightlyResult, Environment] | None:
        position = int(history.position[case, -1])
        task, first = by_key.get(keys[position]), store.result(run, position)
        if task is None or not isinstance(first, NightlyResult):
            return None
        return task, first, store.environment(run, position)

    history = load_history(store, run)
    for case in _newly_failing(history):
        if (found := tonight(history, case)) and not found[1].retests:
            task, first, environment = found
            notice(f"measuring {history.cases[case].label} again, for its status ({first.status})")
            store.add(run, task.key, _retest_failure(run, first, measure(task, 2)), environment)
    history = load_history(store, run)  # a case that passed at its second try has figures now
    for case, alarms in _looking_worse(store, history, min_effect):
        if (found := tonight(history, case)) and _awaits_retest(found[1]):
            task, first, environment = found
            what = " and ".join(alarm.series.metric for alarm in alarms)
            notice(f"measuring {history.cases[case].label} again, for its {what}")
            trials = [RetestEvidence(store, history, alarm) for alarm in alarms]
            store.add(
                run, task.key, _retest_figures(run, task, first, trials, measure), environment
            )


def _awaits_retest(result: NightlyResult) -> bool:
    return result.ok and all(each.metric == "status" for each in result.retests)


def _newly_failing(history: History) -> Iterator[int]:
    for case, ran in enumerate(history.ran):
        statuses = history.status[case, ran]
        if ran[-1] and len(statuses) > 1 and statuses[-2] == OK != statuses[-1]:
            yield case


def _looking_worse(
    store: Store, history: History, min_effect: float
) -> Iterator[tuple[int, list[Alarm]]]:
    accepted = {
        (change.case, change.metric, change.run)
        for change in changes(store, history, min_effect)
        if change.acknowledged
    }
    for case in np.flatnonzero(history.status[:, -1] == OK).tolist():
        if alarms := [
            alarm
            for alarm in fresh_alarms(history, case, min_effect)
            if (case, alarm.series.metric, alarm.since) not in accepted
        ]:
            yield case, alarms


def _retest_failure(run: str, first: NightlyResult, second: NightlyResult) -> NightlyResult:
    """A crash that does not come back is forgiven. A wrong answer never is."""
    kept = second if first.status != "wrong" and second.status in ("ok", "wrong") else first
    if second.ok:
        kept.notes.append(f"flaky: one try was {first.status} ({first.reason}), and the next ok")
    kept.retests = [Retest(metric="status", since=run, confirmed=not second.ok)]
    return kept


def _retest_figures(
    run: str, task: Task, first: NightlyResult, trials: list[RetestEvidence], measure: Measure
) -> NightlyResult:
    further: list[NightlyResult] = []
    failures: list[NightlyResult] = []
    second = 2 + len(first.retests)
    for number in range(second, second + _REPEATS):
        result = measure(task, number)
        if result.status == "wrong":
            return _retest_failure(run, result, first)
        (further if result.ok else failures).append(result)
        if all(_is_refuted(trial, further) for trial in trials):
            break
    verdicts = [_verdict(trial, first, further, bool(failures)) for trial in trials]
    retests = [each for each in verdicts if each]
    # A figure that stands is stored, though another measurement may have lacked it.
    ranked = [t.alarm for t, each in zip(trials, verdicts, strict=True) if each and each.stands]
    kept = _typical([first, *further], ranked[0] if ranked else trials[0].alarm)
    kept.notes += [note for note in first.notes if note.startswith("flaky") and kept is not first]
    kept.notes += [f"flaky: measuring it again ended in {e.status} ({e.reason})" for e in failures]
    kept.notes += [_remark(each) for each in retests if not each.confirmed]
    kept.retests = [*first.retests, *retests]
    return kept


def _is_refuted(trial: RetestEvidence, further: list[NightlyResult]) -> bool:
    """One measurement at the old level is enough against an alarm that rests on one night."""
    usable = [each for each in further if trial.alarm.value(each) is not None]
    return trial.alarm.sudden and bool(usable) and not trial.holds(usable)


def _verdict(
    trial: RetestEvidence, first: NightlyResult, further: list[NightlyResult], failed: bool
) -> Retest | None:
    """A measurement that failed, or lacks the figure, speaks neither for nor against an alarm."""
    alarm = trial.alarm
    usable = [each for each in further if alarm.value(each) is not None]
    if not usable and not alarm.sudden:
        return None  # as when a cold compile is now cached: the history stands
    holds = trial.holds(usable) if usable else failed or trial.holds([first])
    return Retest(
        metric=alarm.series.metric,
        since=alarm.since,
        confirmed=holds and len(usable) == _REPEATS,
        unsettled=holds and len(usable) < _REPEATS,
        values=[value for each in (first, *usable) if (value := alarm.value(each)) is not None],
    )


def _remark(retest: Retest) -> str:
    if retest.unsettled:
        return (
            f"its {retest.metric} looked worse and could not be measured twice more, so it stands"
        )
    return f"its {retest.metric} looked worse, which new processes did not confirm"


def _typical(measured: list[NightlyResult], alarm: Alarm) -> NightlyResult:
    """The middle one of three, or the better of two."""
    comparable = [each for each in measured if alarm.value(each) is not None]
    comparable.sort(key=lambda each: (alarm.value(each) or 0) * alarm.series.sign)
    return comparable[(len(comparable) - 1) // 2]

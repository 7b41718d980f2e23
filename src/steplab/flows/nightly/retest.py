"""Measures again, in new processes, each case that looks worse tonight than it was."""

from collections.abc import Callable, Iterator, Sequence

from steplab.flows.tasks import Task
from steplab.history.alarms import Alarm, Trial, fresh_alarms
from steplab.history.changes import changes
from steplab.history.series import OK, History, load_history
from steplab.spec.nightly import NightlyResult, Retest
from steplab.store.store import Store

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
    history, by_key = load_history(store, run), {task.key: task for task in tasks}
    keys = store.keys(run)
    for case, alarms in _suspects(store, history, min_effect):
        position = int(history.position[case, -1])
        task, first = by_key.get(keys[position]), store.result(run, position)
        if task is None or not isinstance(first, NightlyResult) or first.retests:
            continue
        what = " and ".join(alarm.series.metric for alarm in alarms) or f"status ({first.status})"
        notice(f"measuring {history.cases[case].label} again, for its {what}")
        if first.ok:
            trials = [Trial(store, history, alarm) for alarm in alarms]
            kept = _retest_figures(run, task, first, trials, measure)
        else:
            kept = _retest_failure(run, first, measure(task, 2))
        store.add(run, task.key, kept, store.environment(run, position))


def _suspects(
    store: Store, history: History, min_effect: float
) -> Iterator[tuple[int, list[Alarm]]]:
    """A case that newly fails has no alarms."""
    accepted = {
        (change.case, change.metric, change.run)
        for change in changes(store, history, min_effect)
        if change.acknowledged
    }
    for case, ran in enumerate(history.ran):
        if not ran[-1]:
            continue
        statuses = history.status[case, ran]
        if statuses[-1] != OK:
            if len(statuses) > 1 and statuses[-2] == OK:
                yield case, []
        elif alarms := [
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
    run: str, task: Task, first: NightlyResult, trials: list[Trial], measure: Measure
) -> NightlyResult:
    further: list[NightlyResult] = []
    for number in range(2, 2 + _REPEATS):
        result = measure(task, number)
        if result.status == "wrong":
            return _retest_failure(run, result, first)
        if not result.ok:
            first.notes.append(f"flaky: measuring it again ended in {result.status}")
            break
        further.append(result)
        if all(trial.alarm.sudden and not trial.holds(further) for trial in trials):
            break
    measured, retests = [first, *further], []
    for trial in trials:
        alarm = trial.alarm
        values = [value for each in measured if (value := alarm.value(each)) is not None]
        if len(values) == 1 and not alarm.sudden:
            continue  # nothing to compare, as when a cold compile is now cached: the history stands
        confirmed = len(further) == _REPEATS and trial.holds(further)
        metric = alarm.series.metric
        retests.append(Retest(metric=metric, since=alarm.since, confirmed=confirmed, values=values))
    kept = _typical(measured, trials[0].alarm)
    kept.retests = retests
    kept.notes += [
        f"its {each.metric} looked worse, which new processes did not confirm"
        for each in retests
        if not each.confirmed
    ]
    return kept


def _typical(measured: list[NightlyResult], alarm: Alarm) -> NightlyResult:
    """The middle one of three, or the better of two."""
    comparable = [each for each in measured if alarm.value(each) is not None]
    comparable.sort(key=lambda each: (alarm.value(each) or 0) * alarm.series.sign)
    return comparable[(len(comparable) - 1) // 2]

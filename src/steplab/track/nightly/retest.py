"""Runs each case that got worse tonight again, in new processes."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from steplab.core.environment import Environment
from steplab.run.tasks import Task
from steplab.store.store import Store
from steplab.track.history.changes import changes
from steplab.track.history.metrics import METRICS
from steplab.track.history.series import OK, History, load_history
from steplab.track.nightly.alarms import Alarm, RetestEvidence, new_alarms
from steplab.track.nightly.result import NightlyResult, Retest

Measure = Callable[[Task, int], NightlyResult]
"""Runs a task again. The number says which attempt this is."""
_REPEATS = 2


def retest(
    store: Store,
    run: str,
    tasks: Sequence[Task],
    measure: Measure,
    min_effect: float,
    notice: Callable[[str], None],
) -> None:
    """Retests, and replaces the stored results. It runs after all cases, so that a short
    disturbance of the machine is over."""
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
            notice(f"running {history.cases[case].label} again: its status is now {first.status}")
            store.add(run, task.key, _retest_failure(run, first, measure(task, 2)), environment)
    history = load_history(store, run)  # a case that passed at its second try has figures now
    for case, alarms in _looking_worse(store, history, min_effect):
        if (found := tonight(history, case)) and _awaits_retest(found[1]):
            task, first, environment = found
            what = " and ".join(METRICS[alarm.series.metric].label for alarm in alarms)
            notice(f"measuring {history.cases[case].label} again: its {what} got worse")
            evidences = [RetestEvidence(store, history, alarm) for alarm in alarms]
            store.add(
                run, task.key, _retest_figures(run, task, first, evidences, measure), environment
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
            for alarm in new_alarms(history, case, min_effect)
            if (case, alarm.series.metric, alarm.since) not in accepted
        ]:
            yield case, alarms


def _retest_failure(run: str, first: NightlyResult, second: NightlyResult) -> NightlyResult:
    """A crash that does not recur counts as flaky. A `wrong` result always counts."""
    kept = second if first.status != "wrong" and second.status in ("ok", "wrong") else first
    if second.ok:
        kept.notes.append(f"flaky: one attempt was {first.status} ({first.reason}), another was ok")
    kept.retests = [Retest(metric="status", since=run, confirmed=not second.ok)]
    return kept


def _retest_figures(
    run: str, task: Task, first: NightlyResult, evidences: list[RetestEvidence], measure: Measure
) -> NightlyResult:
    further: list[NightlyResult] = []
    failures: list[NightlyResult] = []
    second = 2 + len(first.retests)
    for number in range(second, second + _REPEATS):
        result = measure(task, number)
        if result.status == "wrong":
            return _retest_failure(run, result, first)
        (further if result.ok else failures).append(result)
        if all(_is_refuted(evidence, further) for evidence in evidences):
            break
    verdicts = [_verdict(evidence, first, further, bool(failures)) for evidence in evidences]
    retests = [each for each in verdicts if each]
    # Choose by an alarm that was not refuted, so that the stored result has a value for it.
    ranked = [t.alarm for t, each in zip(evidences, verdicts, strict=True) if each and each.stands]
    kept = _typical([first, *further], ranked[0] if ranked else evidences[0].alarm)
    kept.notes += [note for note in first.notes if note.startswith("flaky") and kept is not first]
    kept.notes += [f"flaky: a retest ended with status {e.status} ({e.reason})" for e in failures]
    kept.notes += [_retest_note(each) for each in retests if not each.confirmed]
    kept.retests = [*first.retests, *retests]
    return kept


def _is_refuted(evidence: RetestEvidence, further: list[NightlyResult]) -> bool:
    """One measurement at the old level refutes an alarm whose only evidence is tonight."""
    usable = [each for each in further if evidence.alarm.value(each) is not None]
    return evidence.alarm.sudden and bool(usable) and not evidence.holds(usable)


def _verdict(
    evidence: RetestEvidence, first: NightlyResult, further: list[NightlyResult], failed: bool
) -> Retest | None:
    """Measurements that failed, or that lack the metric, count neither for nor against an alarm."""
    alarm = evidence.alarm
    usable = [each for each in further if alarm.value(each) is not None]
    if not usable and not alarm.sudden:
        return None  # nothing to compare, as when a cold compile is now cached
    holds = evidence.holds(usable) if usable else failed or evidence.holds([first])
    return Retest(
        metric=alarm.series.metric,
        since=alarm.since,
        confirmed=holds and len(usable) == _REPEATS,
        unsettled=holds and len(usable) < _REPEATS,
        values=[value for each in (first, *usable) if (value := alarm.value(each)) is not None],
    )


def _retest_note(retest: Retest) -> str:
    name = METRICS[retest.metric].label
    if retest.unsettled:
        return f"its {name} got worse and fewer than 2 retests succeeded, so the regression counts"
    return f"its {name} looked worse at first, but a retest in new processes did not confirm that"


def _typical(measured: list[NightlyResult], alarm: Alarm) -> NightlyResult:
    """The result to store: the median of three, or the better of two."""
    comparable = [each for each in measured if alarm.value(each) is not None]
    comparable.sort(key=lambda each: (alarm.value(each) or 0) * alarm.series.sign)
    return comparable[(len(comparable) - 1) // 2]

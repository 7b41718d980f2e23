"""Regressions and failures that somebody has accepted, so that they no longer fail the job."""

import math
from collections import defaultdict
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec
import numpy as np
from msgspec.structs import replace

from steplab.core.errors import InputError
from steplab.store.documents import decoded
from steplab.store.series import fingerprint, hardware_name, same_hardware
from steplab.store.store import Store
from steplab.track.changes.result import Acknowledgement, HistoryChange
from steplab.track.history.levels import MAX_MOVE
from steplab.track.history.series import History

ID_LENGTH = 8
_MAX_GROWTH = 1.5
"""A change that grows beyond this multiple of its accepted size fails the job again."""


def change_id(history: History, case: int, column: int) -> str:
    tracked = history.cases[case]
    parts = (tracked.key, hardware_name(tracked.hardware), history.nights[column].run)
    return fingerprint(parts)[:ID_LENGTH]


def has_id(history: History, change: HistoryChange, name: str) -> bool:
    """Whether the change has this id, or had it before later nights moved its change point."""
    if name == change.id or change.metric == "status":
        return name == change.id
    return any(
        name == change_id(history, change.case, at) for at in _nearby_columns(history, change)
    )


def stored(store: Store) -> list[Acknowledgement]:
    rows = store.database.rows("SELECT document FROM acknowledgements ORDER BY rowid")
    return [decoded(text, Acknowledgement, "an acknowledgement") for (text,) in rows]


def acknowledge(
    store: Store, history: History, accepted: Sequence[HistoryChange], note: str
) -> None:
    now = datetime.now(UTC).isoformat(timespec="seconds")
    with store.database.writing() as database:
        for change in accepted:
            record = Acknowledgement(
                id=change.id,
                note=note,
                time=now,
                kind=history.kind,
                hardware=history.cases[change.case].hardware,
                series=history.cases[change.case].key,
                run=change.run,
                metric=change.metric,
                ratio=change.ratio,
                status=change.status_after,
                end_run=change.end_run,
            )
            row = (change.id, change.metric, msgspec.json.encode(record).decode())
            database.execute("REPLACE INTO acknowledgements VALUES (?, ?, ?)", row)


def withdraw(store: Store, names: Sequence[str]) -> None:
    known = {each.id for each in stored(store)}
    if missing := [name for name in names if name not in known]:
        raise InputError(f"no acknowledgement has the id {missing[0]!r}; see `steplab changes`")
    with store.database.writing() as database:
        database.executemany("DELETE FROM acknowledgements WHERE id = ?", zip(names))


def applied(store: Store, history: History, found: list[HistoryChange]) -> list[HistoryChange]:
    """Marks the acknowledged changes. Each acknowledgement applies to the one change nearest to its
    night, and gives that change the id that was acknowledged."""
    places = defaultdict(list)
    for at, change in enumerate(found):
        if change.kind in ("regression", "fails"):
            places[history.cases[change.case].key, change.metric].append(at)
    found = list(found)
    for record in stored(store):
        column = history.columns.get(record.run)
        if record.kind != history.kind or column is None:
            continue
        own = [
            at
            for at in places[record.series, record.metric]
            if _matches(history, found[at], record)
        ]
        if own:
            alike = [at for at in own if bool(found[at].end_run) == bool(record.end_run)]
            at = min((abs(found[at].index - column), at) for at in alike or own)[1]
            if not _has_grown(found[at], record):
                found[at] = replace(found[at], id=record.id, acknowledged=record, failing=False)
    return found


def _matches(history: History, change: HistoryChange, record: Acknowledgement) -> bool:
    if not same_hardware(history.cases[change.case].hardware, record.hardware):
        return False
    if change.metric == "status":
        return change.run == record.run
    first = history.columns[record.run]
    last = history.columns.get(record.end_run or record.run, first)
    return any(first <= column <= last for column in _nearby_columns(history, change))


def _has_grown(change: HistoryChange, record: Acknowledgement) -> bool:
    if not change.ratio or not record.ratio:
        return False
    return abs(math.log(change.ratio)) > _MAX_GROWTH * abs(math.log(record.ratio)) + 0.02


def _nearby_columns(history: History, change: HistoryChange) -> list[int]:
    """The case's nights within and next to the change. A drift gets more before its start, which is
    less certain than a step's."""
    columns = np.flatnonzero(history.ran[change.case])
    first, last = np.searchsorted(columns, [change.index, change.last_index]).tolist()
    reach = max(MAX_MOVE, (last - first) // 4)
    return columns[max(0, first - reach) : last + MAX_MOVE + 1].tolist()

"""Finds the changes in a store's histories, and records acknowledgements of them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from steplab.core import secrets
from steplab.core.errors import InputError
from steplab.store.store import Store
from steplab.track.changes.result import HistoryChange
from steplab.track.history import acknowledgements
from steplab.track.history.changes import changes
from steplab.track.history.series import History, load_histories


class StoreChanges(NamedTuple):
    history: History
    changes: list[HistoryChange]
    """Includes a failure for each case that has never passed."""


def stored_changes(
    store: Store, min_effect: float, repository: Path | None = None
) -> list[StoreChanges]:
    """One entry for each history, starting with the latest run's. Raises InputError."""
    if repository and not repository.is_dir():
        raise InputError(f"--repo: there is no folder {repository}")
    if not (histories := load_histories(store)):
        raise InputError(f"{store.folder} holds no run of nightly or bench")
    return [
        StoreChanges(history, changes(store, history, min_effect, repository, never_passed=True))
        for history in histories
    ]


def acknowledge(store: Store, names: Sequence[str], note: str, min_effect: float) -> None:
    """The name `all` means every change that fails the job. If an id is unknown, writes nothing."""
    if not note.strip():
        raise InputError("--acknowledge needs --note to say why the change is accepted")
    found = stored_changes(store, min_effect)
    chosen = [
        (history, _changes_with_id(history, own, name), name)
        for history, own in found
        for name in names
    ]
    for name in names:
        if not any(accepted for _, accepted, given in chosen if given == name):
            what = "fails the job" if name == "all" else f"that is open has the id {name!r}"
            raise InputError(f"no regression or failure {what}; see `steplab changes`")
    for history, accepted, _ in chosen:
        acknowledgements.acknowledge(store, history, accepted, secrets.scrub(note.strip(), []))


def _changes_with_id(
    history: History, found: list[HistoryChange], name: str
) -> list[HistoryChange]:
    if name == "all":
        return [change for change in found if change.failing]
    if any(change.id == name for change in found):
        return [change for change in found if change.open and change.id == name]
    return [c for c in found if c.open and acknowledgements.has_id(history, c, name)]

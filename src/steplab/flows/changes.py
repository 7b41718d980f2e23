"""The changes of a store, and acknowledging them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from steplab.history import acknowledgements
from steplab.history.changes import changes
from steplab.history.series import History, load_histories
from steplab.spec import secrets
from steplab.spec.changes import Change
from steplab.spec.errors import InputError
from steplab.store.store import Store


class Found(NamedTuple):
    history: History
    changes: list[Change]
    """With the cases that have never passed."""


def stored_changes(store: Store, min_effect: float, repository: Path | None = None) -> list[Found]:
    """Of every history, that of the latest run first. Raises InputError."""
    if repository and not repository.is_dir():
        raise InputError(f"--repo: there is no folder {repository}")
    if not (histories := load_histories(store)):
        raise InputError(f"{store.folder} holds no run of nightly or bench")
    return [
        Found(history, changes(store, history, min_effect, repository, never_passed=True))
        for history in histories
    ]


def acknowledge(store: Store, names: Sequence[str], note: str, min_effect: float) -> None:
    """`all` names everything that fails the job. One unknown id, and nothing is written."""
    if not note.strip():
        raise InputError("say why with --note")
    found = stored_changes(store, min_effect)
    chosen = [
        (history, _called(history, own, name), name) for history, own in found for name in names
    ]
    for name in names:
        if not any(accepted for _, accepted, its in chosen if its == name):
            what = "fails the job" if name == "all" else f"that is open has the id {name!r}"
            raise InputError(f"no regression or failure {what}; see `steplab changes`")
    for history, accepted, _ in chosen:
        acknowledgements.acknowledge(store, history, accepted, secrets.scrub(note.strip(), []))


def _called(history: History, found: list[Change], name: str) -> list[Change]:
    if name == "all":
        return [change for change in found if change.failing]
    if any(change.id == name for change in found):
        return [change for change in found if change.open and change.id == name]
    return [c for c in found if c.open and acknowledgements.is_called(history, c, name)]

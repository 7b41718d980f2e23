"""`steplab changes` on the store."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from steplab.cli import output
from steplab.core.errors import InputError
from steplab.store.store import Store
from steplab.track.changes.in_store import acknowledge, stored_changes
from steplab.track.changes.store_tables import MAX_PAST_CHANGES, history_lines
from steplab.track.history.acknowledgements import withdraw

STORE_OPTIONS = [
    click.Option(
        ["--acknowledge", "--ack"],
        multiple=True,
        metavar="ID",
        help="Accept this regression or failure as known, so that it no longer causes exit status "
        "1. Give an id or `all`; repeatable.",
    ),
    click.Option(
        ["--note"], default="", metavar="TEXT", help="The reason to store with --acknowledge."
    ),
    click.Option(
        ["--unacknowledge"], multiple=True, metavar="ID", help="Undo an --acknowledge; repeatable."
    ),
    click.Option(
        ["--repo"],
        type=click.Path(path_type=Path),
        metavar="DIR",
        help="A git clone of the code under test, in which to look up commit messages.",
    ),
    click.Option(
        ["--all", "everything"],
        is_flag=True,
        help=f"Print every past change, not the last {MAX_PAST_CHANGES}.",
    ),
]


def run(store: Path, min_effect: float, as_json: bool, flags: dict[str, Any]) -> int:
    """`flags` are those of STORE_OPTIONS. Returns the exit status."""
    accepted, undone = _ids(flags["acknowledge"]), _ids(flags["unacknowledge"])
    if flags["note"] and not accepted:
        raise InputError("--note goes with --acknowledge ID")
    if accepted and undone:
        raise InputError("give --acknowledge or --unacknowledge, not both")
    with Store(store, notice=output.notice) as stored:
        if accepted:
            acknowledge(stored, accepted, flags["note"], min_effect)
        if undone:
            withdraw(stored, undone)
        found = stored_changes(stored, min_effect, flags["repo"])
    every = [change for each in found for change in each.changes]
    changed = [change for change in every if change.previous_run]
    if as_json:
        never = [change for change in every if not change.previous_run]
        output.print_json({"changes": changed, "never_passed": never})
    else:
        output.print_lines(history_lines(found, flags["everything"], store, output.width()))
    return int(any(change.failing for change in changed) and not (accepted or undone))


def _ids(typed: Sequence[str]) -> list[str]:
    return [word for text in typed for word in text.lower().replace(",", " ").split()]

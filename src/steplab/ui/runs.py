"""Stored runs for the terminal."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.text import Text

from steplab.core.environment import Environment, Hardware
from steplab.store import DEFAULT_FOLDER
from steplab.store.store import StoredRun
from steplab.ui.layout import Column, paragraph, table
from steplab.ui.numbers import memory, plural


def stored_as(store: Path, run: str | None) -> str:
    return f"Stored in {store} as run {run}."


def command_on(store: Path, words: str) -> str:
    """A command for the user to copy, with `--store` if this is not the default store."""
    elsewhere = store != Path(DEFAULT_FOLDER)
    return f"steplab {words}" + f" --store {shlex.quote(str(store.expanduser()))}" * elsewhere


def listing(runs: Sequence[StoredRun], width: int) -> Iterator[Text]:
    columns = [
        Column("command", [run.command for run in runs], left=True),
        Column("commit", [_commit(run.environment) for run in runs], left=True),
        Column(
            "cases", [tally(run.statuses | {"missing": run.missing}) for run in runs], left=True
        ),
    ]
    return table([Column("run", [run.id for run in runs], left=True)], columns, width)


def heading(run: StoredRun, width: int) -> Iterator[Text]:
    environment = run.environment
    facts = {
        "started": f"{run.started[:19].replace('T', ' ')} UTC on {environment.host}",
        "machine": hardware(environment.hardware),
        "commit": _commit(environment),
        "versions": versions(environment),
        "flags": ", ".join(f"{name}={value}" for name, value in environment.flags.items()),
    }
    yield Text(f"{run.command} run {run.id}", "bold")
    yield from (paragraph(f"{name}: {text}", width) for name, text in facts.items() if text)
    if run.missing:
        yield Text(f"{plural(run.missing, 'case')} without a result; --resume runs them", "yellow")


def hardware(own: Hardware) -> str:
    gpus = [f"{count} × {name}" for name, count in Counter(g.name for g in own.gpus).items()]
    parts = [own.cpu, plural(own.cores, "core"), memory(own.memory_mb), *gpus]
    return ", ".join(parts) if own.cpus else own.cpu


def versions(environment: Environment) -> str:
    return ", ".join(f"{name} {version[:24]}" for name, version in environment.versions.items())


def tally(statuses: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {status}" for status, count in statuses.items() if count)


def _commit(environment: Environment) -> str:
    git = environment.git
    return git.commit[:8] + "+edits" * git.dirty if git else ""

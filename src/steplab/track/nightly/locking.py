"""Lets one night run on a machine at a time, and decides whether to resume an earlier night."""

import fcntl
import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import IO

from steplab.core.errors import InputError
from steplab.run.resuming import outdated
from steplab.run.sweep import environment_changes
from steplab.run.tasks import Task
from steplab.store.nights import NightInfo
from steplab.store.series import fingerprint, same_hardware
from steplab.store.store import Store

Notice = Callable[[str], None]
_SAME_NIGHT = timedelta(hours=20)


@contextmanager
def machine_lock(store: Store, max_wait_s: float, notice: Notice) -> Iterator[None]:
    """Two nights on one machine would slow each other, and one's build would change the other's
    code. The operating system releases the lock if this process dies."""
    path = store.folder / f"nightly-{fingerprint(platform.node())[:8]}.lock"
    deadline = time.monotonic() + max_wait_s
    with path.open("w") as lock:
        if not _try_lock(lock) and max_wait_s:
            notice("another night is running on this machine; waiting for it to end")
        while not _try_lock(lock):
            if time.monotonic() >= deadline:
                raise InputError(f"another night is still running in {store.folder}; raise --wait")
            time.sleep(0.2)
        yield


def _try_lock(lock: IO[str]) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:
        pass  # a file system without locks: each night still has a run of its own
    return True


def latest_night(store: Store, info: NightInfo) -> str | None:
    """The latest run of this sweep and mode whose build did not fail."""
    own = (info.sweep, info.coverage, None)
    nights = reversed(store.nights().items())
    return next((run for run, n in nights if (n.sweep, n.coverage, n.failure) == own), None)


def resumable(
    store: Store, info: NightInfo, tasks: Sequence[Task], asked: bool, notice: Notice
) -> str | None:
    """The night to resume, if any. A night never mixes results from two versions of the code."""
    name, environment = latest_night(store, info), tasks[0].environment
    if name is None:
        if asked:
            notice("starting a new night: the store has no night of this sweep to resume")
        return None
    run, stored = store.run(name), store.night(name)
    is_recent = datetime.now(UTC) - datetime.fromisoformat(run.started) < _SAME_NIGHT
    if not asked and (not stored or stored.finished or not is_recent or _is_locked(store, name)):
        return None
    changed = environment_changes(run.environment, environment)
    if "hardware" in changed and same_hardware(run.environment.hardware, environment.hardware):
        changed.remove("hardware")
    if changed:
        notice(
            f"starting a new night: the {' and '.join(changed)} changed since night {name} began"
        )
        return None
    if old := outdated(store, name, tasks):
        notice(f"starting a new night: since night {name} began, {old}")
        return None
    notice(f"resuming night {name}")
    return name


def _is_locked(store: Store, run: str) -> bool:
    """Whether another machine that shares the store is writing to this run."""
    try:
        with store.locked(run):
            return False
    except InputError:
        return True

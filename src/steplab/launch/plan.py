"""What the coordinator tells a team's processes when they start."""

import contextlib
import os
import shutil
import signal
from pathlib import Path
from typing import NamedTuple

# Asks a rank for its stacks. Training scripts often take SIGUSR1 and SIGUSR2 for themselves.
STACKS_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2


class Plan(NamedTuple):
    job: str
    """The class that each rank builds, as `module:Class`."""
    ranks: int
    threads: int
    env: dict[str, str]
    """The whole environment of a rank, but for its rank."""
    path: list[str]
    cwd: str
    log: Path
    scratch: Path
    """A private folder. The keeper makes it, and whoever outlives the team removes it."""

    def stacks_file(self, rank: int) -> Path:
        return self.scratch / f"stacks-{rank}"

    @property
    def semaphore_prefix(self) -> str:
        return self.scratch.name

    def remove_scratch(self) -> None:
        shutil.rmtree(self.scratch, ignore_errors=True)
        # Killed processes leave the named semaphores of `multiprocessing` behind.
        with contextlib.suppress(OSError):
            for entry in os.scandir("/dev/shm"):
                if entry.name.startswith(f"sem.{self.semaphore_prefix}-"):
                    Path(entry).unlink(missing_ok=True)

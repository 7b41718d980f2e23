"""What the coordinator tells a team's processes when they start."""

import contextlib
import os
import shutil
import signal
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

# Asks a rank for its stacks. Training scripts often take SIGUSR1 and SIGUSR2 for themselves.
STACKS_SIGNAL = signal.SIGRTMIN + 7 if hasattr(signal, "SIGRTMIN") else signal.SIGUSR2


class WorkerGroupSpec(NamedTuple):
    """A team as it was asked for. See `Launcher.start`."""

    job: str
    ranks: int
    threads: int
    env: Mapping[str, str]
    log: Path
    memory_limit: int | None
    timeout: float | None


class NodeShare(NamedTuple):
    """One machine's part in a team that has ranks on several."""

    node: int
    nodes: int
    first_rank: int
    ranks: int
    """On all machines."""
    rendezvous: str
    interface: str | None
    """The network interface that leads to the others."""


class Affinity(NamedTuple):
    """The part of a machine that a team is kept to. What is empty is not restricted."""

    cpus: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()
    """As CUDA_VISIBLE_DEVICES names them."""


class LaunchConfig(NamedTuple):
    job: str
    """The class that each rank builds, as `module:Class`."""
    ranks: int
    """On this machine."""
    threads: int
    env: dict[str, str]
    """The whole environment of a rank, but for its rank."""
    path: list[str]
    cwd: str
    log: Path
    scratch: Path
    """A private folder. The keeper makes it, and whoever outlives the team removes it."""
    span: NodeShare | None = None
    cpus: tuple[int, ...] = ()

    @property
    def first_rank(self) -> int:
        return self.span.first_rank if self.span else 0

    @property
    def all_ranks(self) -> int:
        return self.span.ranks if self.span else self.ranks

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

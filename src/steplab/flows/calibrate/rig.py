"""Starts the workers that measure a device of this machine."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from steplab.launch.local import Launcher, Team

JOB = "steplab.jobs.calibrate.job"
_TIMEOUT_S = 1800


@dataclass(frozen=True)
class Rig:
    launcher: Launcher
    device: str
    env: Mapping[str, str] = field(default_factory=dict)

    @contextmanager
    def team(self, threads: int = 1, ranks: int = 1) -> Iterator[Team]:
        """Raises CaseFailed."""
        self.launcher.warm([JOB, "torch._dynamo"], self.env)
        with self.launcher.start(
            f"{JOB}:Calibrate", ranks=ranks, threads=threads, env=self.env, timeout=_TIMEOUT_S
        ) as team:
            team.call("claim", self.device, threads)
            yield team

    def machines(self) -> dict[str, dict[str, str]]:
        """For each kind of device here, what tells its profile from another machine's."""
        with Rig(self.launcher, "cpu", self.env).team() as team:
            return team.call("machines")[0]

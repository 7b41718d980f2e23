"""The folder through which a Slurm job and the coordinator talk. Each file is written whole.

job.json     the job's id, and the keys of its tasks; from the coordinator
KEY.began    from the job, when it starts on a task
KEY.json     from the job: the task's result
"""

import os
import shutil
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from steplab.core.environment import Environment
from steplab.core.result_types import result_type
from steplab.run.executors.work import FinishedTask

_TICKET = "job.json"
_LOG_TAIL = 4000


class JobSpec(msgspec.Struct, frozen=True):
    job: str
    keys: list[str]


class _Answer(msgspec.Struct, frozen=True):
    result: msgspec.Raw
    environment: Environment


class JobFolder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def make(cls, parent: Path) -> "JobFolder":
        """Only its owner can read it, because the job's copy of a case may hold a secret."""
        folder = parent / os.urandom(4).hex()
        folder.mkdir(mode=0o700, parents=True)
        return cls(folder)

    def issue(self, ticket: JobSpec) -> None:
        self._write(_TICKET, msgspec.json.encode(ticket))

    def ticket(self) -> JobSpec | None:
        """None if the coordinator died while it submitted the job."""
        with suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode((self.folder / _TICKET).read_bytes(), type=JobSpec)
        return None

    def begin(self, key: str) -> None:
        (self.folder / f"{key}.began").touch()

    def begun(self) -> set[str]:
        return {path.stem for path in self.folder.glob("*.began")}

    def answer(self, done: FinishedTask) -> None:
        result = msgspec.Raw(msgspec.json.encode(done.result))
        self._write(f"{done.key}.json", msgspec.json.encode(_Answer(result, done.environment)))

    def answers(self, command: str, known: Container[str]) -> Iterator[FinishedTask]:
        """All but those with `known` keys. One that cannot be read counts as not yet come."""
        for path in sorted(self.folder.glob("*.json")):
            if path.name == _TICKET or path.stem in known:
                continue
            try:
                found = msgspec.json.decode(path.read_bytes(), type=_Answer)
                result = msgspec.json.decode(found.result, type=result_type(command))
            except (OSError, msgspec.DecodeError):
                continue
            yield FinishedTask(path.stem, result, found.environment)

    def output(self) -> str:
        """The end of what the job printed on each node, without submitit's own remarks."""
        lines = []
        for path in sorted(self.folder.glob("*_log.out"), reverse=True):
            with suppress(OSError), path.open("rb") as file:
                file.seek(max(0, path.stat().st_size - _LOG_TAIL))
                lines += file.read().decode(errors="replace").splitlines()
        return "\n".join(line for line in lines if not line.startswith("submitit INFO")).strip()

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _write(self, name: str, data: bytes) -> None:
        fresh = self.folder / f"{name}.part"
        with fresh.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())  # the node may be lost a moment later
        fresh.replace(self.folder / name)

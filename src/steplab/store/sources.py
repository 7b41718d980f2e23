"""Digests of the files that a case loaded, stored beside its log so `--resume` can see edits."""

import hashlib
import os
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from steplab.core.case import Case
from steplab.core.script import named_files
from steplab.core.user_code import is_python_file
from steplab.store import file_stem
from steplab.store.documents import readable
from steplab.store.loaded_files import LIST_SUFFIX, SUFFIXES

_EDITED_MEANWHILE, _UNREADABLE = "edited", "unreadable"


class SourceDigests(msgspec.Struct, frozen=True, kw_only=True):
    files: dict[str, str]
    """Digests by path. Paths in the working folder are relative, so that a project can be moved."""
    python_path: str
    """A digest of PYTHONPATH, since a different value could import different files."""

    def changed(self) -> list[str]:
        edited = [name for name, digest in self.files.items() if _digest(Path(name)) != digest]
        return edited + ["PYTHONPATH"] * (self.python_path != python_path())


class RunStart(NamedTuple):
    """The time and PYTHONPATH at the start of a run, as its coordinator saw them."""

    time: float
    python_path: str


def python_path() -> str:
    return hashlib.sha256(os.fsencode(os.environ.get("PYTHONPATH", ""))).hexdigest()[:16]


def ask_workers(folder: Path, key: str) -> None:
    """Creates the empty list in which the case's workers will record the files that they load."""
    with suppress(OSError):  # the case itself will say that the store cannot be written
        _path(folder, key).unlink(missing_ok=True)
        _path(folder, key).with_suffix(LIST_SUFFIX).write_bytes(b"")


def record(folder: Path, key: str, cases: Iterable[Case], start: RunStart) -> None:
    """Replaces the workers' list with digests. Without digests, `--resume` reruns the case."""
    with suppress(OSError):
        listed = _path(folder, key).with_suffix(LIST_SUFFIX)
        loaded = [Path(os.fsdecode(name)) for name in listed.read_bytes().split(b"\0") if name]
        listed.unlink()
        named = {path for case in cases for path in _named_files(case)}
        files = {
            str(path): _EDITED_MEANWHILE if path.stat().st_ctime > start.time else _digest(path)
            for path in sorted({*map(_relative_to_cwd, loaded), *named})
            if path.is_file() and str(path).isprintable()
        }
        sources = SourceDigests(files=files, python_path=start.python_path)
        _path(folder, key).write_bytes(msgspec.json.encode(sources))


def recorded(folder: Path, key: str) -> SourceDigests | None:
    """The case's stored digests, or None if they are missing or damaged."""
    with suppress(OSError):
        return readable(_path(folder, key).read_bytes(), SourceDigests)
    return None


def _named_files(case: Case) -> list[Path]:
    """The paths as the case names them. One may be a link that later points to another file."""
    if case.script:
        named = named_files(case.workload, case.arg, case.folder)
        return [path for path in named if path.suffix.lower() in (*SUFFIXES, ".sh", ".bash")]
    files = (name.rpartition(":")[0] for name in (case.loads, case.setup.compile))
    names = [name for name in files if is_python_file(name)]
    if case.loads.startswith("hf:"):
        place = case.loads.removeprefix("hf:").strip()
        names += [place, f"{place}/config.json"]
    return [Path(name) for name in map(os.path.expanduser, [*names, case.hardware or ""]) if name]


def _path(folder: Path, key: str) -> Path:
    return folder / f"{file_stem(key)}.sources"


def _relative_to_cwd(path: Path) -> Path:
    here = Path.cwd()
    return path.relative_to(here) if path.is_relative_to(here) else path


def _digest(path: Path) -> str:
    try:
        status = path.stat()
        return _digest_of(path.absolute(), status.st_ino, status.st_ctime_ns, status.st_size)
    except OSError:
        return _UNREADABLE


@lru_cache(maxsize=65_536)  # the cases of a sweep share most of their files
def _digest_of(path: Path, *version: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]

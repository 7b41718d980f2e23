"""A cache of timings taken on this machine, shared by all runs. The folder is safe to delete."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

_VERSION = 1


def folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(os.environ.get("STEPLAB_CACHE") or Path(home, "steplab"))


def path_of(key: str, kind: str = f"timings-{_VERSION}") -> Path:
    return folder() / kind / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def read(key: str, kind: Any) -> Any:
    """The cached value, or None if it is missing or unreadable."""
    with suppress(OSError, RuntimeError, msgspec.DecodeError):
        return msgspec.json.decode(path_of(key).read_bytes(), type=kind)
    return None


def write(key: str, record: object) -> None:
    with suppress(OSError, RuntimeError):
        store(path_of(key), msgspec.json.encode(record))


def store(path: Path, data: bytes) -> None:
    """Writes atomically: a concurrent reader gets the old file or the new one. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    fresh = path.with_suffix(f".{os.getpid()}")
    fresh.write_bytes(data)
    fresh.replace(path)

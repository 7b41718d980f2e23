"""What steplab has timed of this machine, kept between runs. Deleting the folder is harmless."""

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
    """None when there is no entry, or none that can be read."""
    with suppress(OSError, RuntimeError, msgspec.DecodeError):
        return msgspec.json.decode(path_of(key).read_bytes(), type=kind)
    return None


def write(key: str, record: object) -> None:
    with suppress(OSError, RuntimeError):
        store(path_of(key), msgspec.json.encode(record))


def store(path: Path, data: bytes) -> None:
    """Whoever reads the file meanwhile gets the old one or the new one. Raises OSError."""
    path.parent.mkdir(parents=True, exist_ok=True)
    fresh = path.with_suffix(f".{os.getpid()}")
    fresh.write_bytes(data)
    fresh.replace(path)

"""Timings of operator groups and of links, kept between runs. Deleting the folder is harmless."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

_VERSION = 1


def _path(key: str) -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(os.environ.get("STEPLAB_CACHE") or Path(home, "steplab"))
    return folder / f"timings-{_VERSION}" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.json"


def read(key: str, kind: type) -> Any:
    """None when there is no entry, or none that can be read."""
    with suppress(OSError, RuntimeError, msgspec.DecodeError):
        return msgspec.json.decode(_path(key).read_bytes(), type=kind)
    return None


def write(key: str, record: object) -> None:
    with suppress(OSError, RuntimeError):
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh = path.with_suffix(f".{os.getpid()}")
        fresh.write_bytes(msgspec.json.encode(record))
        fresh.replace(path)

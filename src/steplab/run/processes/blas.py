"""Gives OpenBLAS its threads back in a rank.

The server loads it with one thread, since it starts its pool on loading, and by the time of the
fork it no longer reads the environment.
"""

import contextlib
import ctypes
import os
from collections.abc import Callable
from pathlib import Path

_SETTERS = [
    f"{prefix}openblas_set_num_threads{suffix}"
    for prefix in ("", "scipy_")
    for suffix in ("", "64_")
]
_loaded: dict[str, Callable[[int], object]] = {}


def find_libraries() -> None:
    """Note each copy that is loaded by now: numpy and scipy bring one each."""
    with contextlib.suppress(OSError):
        lines = os.fsdecode(Path("/proc/self/maps").read_bytes()).splitlines()
        for path in {line.split(maxsplit=5)[-1] for line in lines if "openblas" in line}:
            with contextlib.suppress(OSError):
                library = ctypes.CDLL(path, os.RTLD_NOLOAD)
                for name in _SETTERS:
                    if hasattr(library, name):
                        _loaded[path] = getattr(library, name)


def set_threads(count: int) -> None:
    if count > 1:
        for setter in _loaded.values():
            setter(count)

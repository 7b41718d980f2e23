"""Where this machine's profile is saved."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from steplab.core import cache
from steplab.core.errors import InputError
from steplab.sim.hardware.files import encode_profile, load_profile
from steplab.sim.hardware.profile import VERSION, HardwareProfile


def default_path(machine: Mapping[str, str]) -> Path:
    """The path depends on the machine and on torch's version, as machines may share a
    home folder."""
    return cache.path_of(json.dumps(machine, sort_keys=True), f"profiles-{VERSION}")


def is_profile(path: Path) -> bool:
    """Whether `calibrate` wrote the file. It must not overwrite a datasheet that a user wrote."""
    try:
        return "date" in load_profile(path).machine
    except InputError:
        return False


def save(profile: HardwareProfile, path: Path) -> None:
    """Raises InputError."""
    try:
        cache.store(path.resolve(), encode_profile(profile))
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None


def check_writable(path: Path) -> None:
    """Raises InputError now, and not after minutes of measuring, if saving would fail."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.resolve().parent).close()
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    if path.exists() and not path.is_file():
        raise InputError(f"cannot write {path}: it is not a regular file")

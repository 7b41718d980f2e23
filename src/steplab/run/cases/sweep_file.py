"""Sweep files: matrices and controls in TOML, from the user or bundled with the package."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from steplab.core import values
from steplab.core.controls import Controls
from steplab.core.errors import InputError, unknown
from steplab.core.keys import at, key_name, keys_of, read_key
from steplab.core.script import script_file
from steplab.core.user_code import is_python_file
from steplab.readers.text import parse_toml, read_text
from steplab.run.cases.matrix import BASELINE_KEYS, CASE_KEYS, RUN_KEYS, Axis, Matrix
from steplab.run.cases.night_options import NightOptions
from steplab.run.cases.selection_keys import paths

_BUNDLED = Path(__file__).parent / "sweeps"
_MATRIX_HEADER = re.compile(r"\s*\[\[?\s*matrix\s*\]", re.IGNORECASE)


@dataclass(frozen=True)
class Sweep:
    matrices: list[Matrix] = field(default_factory=lambda: [Matrix()])
    controls: dict[str, Any] = field(default_factory=dict)
    policy: list[str] = field(default_factory=list)
    fast: bool = False
    night: dict[str, Any] = field(default_factory=dict)
    """The keys of NightOptions."""
    gate: Any = field(default_factory=dict)
    """The `[gate]` table, which that command reads."""


def bundled_sweeps() -> list[str]:
    return sorted(path.stem for path in _BUNDLED.glob("*.toml"))


def read_sweep(name: str) -> Sweep:
    """The sweep in that file, or else the bundled one of that name. Raises InputError."""
    path = _find(name)
    text = read_text(path)
    document = parse_toml(text, name)
    places = _Places(name, text.split("\n"))
    tables, controls, shared, night = [], {}, {}, {}
    policy, fast, gate = [], False, {}
    for typed, value in document.items():
        key = key_name(typed)
        with at(places.within(0)(key)):
            if key == "matrix":
                tables += _tables(value)
            elif key == "policy":
                policy = [_file_beside(file, path.parent) for file in paths(value)]
            elif key == "fast":
                fast = values.boolean(value)
            elif key == "gate":
                gate = value
            elif key in keys_of(Controls):
                controls[key] = read_key(Controls, key, value)
            elif key in keys_of(NightOptions):
                night[key] = read_key(NightOptions, key, value)
            elif key in CASE_KEYS:
                shared[key] = value
            else:
                raise unknown("key", typed, ["matrix", "gate", *RUN_KEYS, *CASE_KEYS])
    if controls.get("overheads"):
        controls["overheads"] = _file_beside(controls["overheads"], path.parent)
    if night.get("repository"):
        night["repository"] = _file_beside(night["repository"], path.parent)
    if not tables and not shared:
        raise InputError(f"{name} has no [[matrix]]")
    common = Matrix.read(shared, places.within(0))
    own = [Matrix.read(table, places.within(n)) for n, table in enumerate(tables or [{}], 1)]
    matrices = [_with_paths_resolved(common.overridden(matrix), path.parent) for matrix in own]
    return Sweep(matrices, controls, policy, fast, night, gate)


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    if path.exists() and not path.is_dir():
        return path
    if name.lower() in bundled_sweeps():
        return _BUNDLED / f"{name.lower()}.toml"
    if path.suffix or len(path.parts) > 1:
        return path  # reading it will raise the right error
    raise unknown("sweep", name, bundled_sweeps())


def _tables(value: Any) -> list[dict[str, Any]]:
    tables = value if isinstance(value, list) else [value]
    if not all(isinstance(table, dict) for table in tables):
        raise InputError("write each matrix as a [[matrix]] table")
    return tables


@dataclass(frozen=True)
class _Places:
    """Finds a key's line again, because tomllib keeps no positions."""

    name: str
    lines: list[str]

    def within(self, matrix: int) -> Callable[[str], str]:
        """A function from a key to its file and line, in the n-th matrix. 0 is the file's top."""
        return lambda key: self._place(matrix, key)

    def _place(self, matrix: int, key: str) -> str:
        word = re.escape(key_name(key).rpartition(".")[2])
        pattern = re.compile(rf"^[^#]*?(?<!\w){word}[\"']?\s*[=.\]]")
        starts = self._starts
        first, last = (starts[matrix], starts[matrix + 1]) if matrix + 1 < len(starts) else (0, 0)
        for number in range(first, last):
            if pattern.search(key_name(self.lines[number])):
                return f"{self.name}, line {number + 1}"
        return self.name

    @cached_property
    def _starts(self) -> list[int]:
        headers = [number for number, line in enumerate(self.lines) if _MATRIX_HEADER.match(line)]
        return [0, *headers, len(self.lines)]


def _with_paths_resolved(matrix: Matrix, folder: Path) -> Matrix:
    """Resolves file names against the sweep's folder, so that it runs from any working folder."""
    axes = dict(matrix.axes)
    if backends := axes.get("compile"):
        axes["compile"] = Axis([_beside(name, folder) for name in backends.values], backends.place)
    if hardware := axes.get("hardware"):
        named = [
            _file_beside(name, folder) if Path(name).suffix else name for name in hardware.values
        ]
        axes["hardware"] = Axis(named, hardware.place)
    for against in (each for key in BASELINE_KEYS if key in axes for each in axes[key].values):
        against |= {k: _beside(against[k], folder) for k in ("workload", "compile") if k in against}
    workloads = axes["workload"].values if "workload" in axes else []
    sources = {name: found for name in workloads if (found := _beside(name, folder)) != name}
    commands = axes["command"].values if "command" in axes else []
    sources |= {command: str(folder) for command in commands if _is_beside(command, folder)}
    selection = dict(matrix.selection)
    if lists := selection.get("models"):
        selection["models"] = [_file_beside(name, folder) for name in lists]
    return Matrix(axes, sources, selection)


def _file_beside(name: str, folder: Path) -> str:
    # Path.exists raises on a name that is too long.
    return str(folder / name) if os.path.exists(folder / name) else name  # noqa: PTH110


def _beside(name: str, folder: Path) -> str:
    path = name.removeprefix("hf:") if name.startswith("hf:") else name.rpartition(":")[0]
    is_path = name.startswith("hf:") or is_python_file(path)
    if is_path and folder.resolve() != Path.cwd() and (folder / path).exists():
        return name.replace(path, str(folder / path), 1)
    return name


def _is_beside(command: str, folder: Path) -> bool:
    """Whether the command's script is in the sweep's folder. It then runs there."""
    file = script_file(command, {}, str(folder.resolve()))
    elsewhere = folder.resolve() != Path.cwd()
    return elsewhere and file is not None and str(file) not in command

"""Notes, inside a worker, the files of code and configuration that it has loaded.

Nothing here runs during a step: an audit hook would see more, but would be timed and compiled.
"""

import builtins
import io
import os
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
LIST_SUFFIX = ".loaded"
_SUFFIXES = (
    *(".py", ".pyc", ".c", ".cpp", ".cu", ".cuh", ".h"),
    *(".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin"),
)
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "STEPLAB_TEAM")
_GENERATED = ("_remote_module", "torch._inductor.runtime.compile_tasks.")
_OWN = f"{Path(__file__).parents[1]}{os.sep}"
_PYTHON = f"{Path(os.__file__).parent}{os.sep}"


class _Recorder:
    def __init__(self, target: Path) -> None:
        self._target = target
        self._seen: set[str] = set()
        self._listed: set[str] = set()
        self._sought: list[tuple[str, Sequence[str] | None]] = []
        self.read: set[str] = set()
        self.written: set[str] = set()
        # The warm server's libraries are known by their versions, unless they are not installed.
        self._known = {"steplab", "__main__", *sys.stdlib_module_names}
        self._known |= {n for n in list(sys.modules) if "." not in n and _is_installed(_file_of(n))}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> None:
        """Finds nothing. A module whose import fails would otherwise leave no trace."""
        self._sought.append((name, None if path is None else list(path)))

    def flush(self) -> None:
        sought, self._sought = self._sought, []
        for name, path in sought:
            own_name = name.rpartition(".")[2]  # its package may have failed too
            spec = None if name in sys.modules else PathFinder.find_spec(own_name, path)
            if spec and spec.origin and not _is_installed(spec.origin):
                self.read.add(spec.origin)
        if fresh := sys.modules.keys() - self._seen:
            self._seen |= fresh
            own = (name for name in fresh if name.partition(".")[0] not in self._known)
            self.read |= {_file_of(name) for name in own if not name.startswith(_GENERATED)}
            self.read |= _native_libraries(self.read)
        if files := self.read - self.written - self._listed - {""}:
            self._listed |= files
            caches = _caches()
            names = b"".join(os.fsencode(f) + b"\0" for f in files if not f.startswith(caches))
            with self._target.open("ab", buffering=0) as target:
                target.write(names)

    def opening(self, real: Callable[..., Any], file: Any, *args: Any, **keys: Any) -> Any:
        opened = real(file, *args, **keys)
        name = "" if isinstance(file, int) else str(Path(os.fsdecode(file)).absolute())
        if name.endswith(_SUFFIXES) and not _is_installed(name) and not name.startswith(_OWN):
            with suppress(ValueError):
                name = source_from_cache(name) if name.endswith(".pyc") else name
            (self.written if opened.writable() else self.read).add(name)
        return opened


_recorder: _Recorder | None = None


def begin(log: Path) -> None:
    """Does nothing unless the coordinator has put an empty list beside this log."""
    global _recorder
    target = log.with_suffix(LIST_SUFFIX)
    _recorder = _Recorder(target) if target.exists() else None
    if _recorder:
        sys.meta_path.insert(0, _recorder)


def flush() -> None:
    if _recorder:
        with suppress(OSError):  # as when the workload has removed its working folder
            _recorder.flush()


def watched(function: Callable[..., T], *args: Any) -> T:
    """Calls it, and also notes the files that it opens: configs, and modules run by their path."""
    if _recorder is None:
        return function(*args)
    homes: list[Any] = [builtins, io, sys.modules["_io"]]  # the import system uses the last
    real = [home.open for home in homes]
    for home, own in zip(homes, real, strict=True):
        home.open = partial(_recorder.opening, own)
    try:
        return function(*args)
    finally:
        for home, own in zip(homes, real, strict=True):
            home.open = own
        flush()  # now, since a worker that hangs or crashes gets no later chance


def _file_of(module: str) -> str:
    try:  # not getattr, which makes a lazy module import all that it has
        file = object.__getattribute__(sys.modules.get(module), "__dict__").get("__file__")
    except AttributeError:
        return ""
    return file if isinstance(file, str) and file.startswith(os.sep) else ""


def _is_installed(file: str) -> bool:
    return file.startswith(_PYTHON) or "/site-packages/" in file or "/dist-packages/" in file


def _native_libraries(files: set[str]) -> set[str]:
    """Those that lie with the user's code. A rebuild changes them, and no module."""
    folders = {Path.cwd(), *(Path(f).parent for f in files if f and not _is_installed(f))}
    within = tuple(f"{folder}{os.sep}" for folder in folders)
    try:
        lines = Path("/proc/self/maps").read_bytes().splitlines()
    except OSError:
        return set()
    mapped = {os.fsdecode(line.split(None, 5)[-1]) for line in lines if line.endswith(b".so")}
    return {file for file in mapped if file.startswith(within) and not _is_installed(file)}


def _caches() -> tuple[str, ...]:
    """Where compilers write the modules that they then load."""
    usual = ("~/.triton", "~/.cache/torch_extensions")
    folders = [*map(os.path.expanduser, usual), *filter(None, map(os.environ.get, _CACHES))]
    inductor = str(Path(tempfile.gettempdir(), "torchinductor_"))
    return inductor, *(f"{Path(folder).absolute()}{os.sep}" for folder in folders)

"""Records, inside a worker, which code and configuration files it has loaded.

`--resume` uses the list to detect edits. Nothing here runs during a step. An audit hook would see
more files, but it would slow the timed step and be traced by torch.compile.
"""

import builtins
import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from importlib.machinery import PathFinder
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any, TypeVar

from steplab.core.platforms import system

T = TypeVar("T")
LIST_SUFFIX = ".loaded"
CHECKOUT_VARIABLE = "STEPLAB_CHECKOUT_FOLDER"
"""Names a temporary checkout. Its commit stands for its files, so `--resume` ignores them."""
_IN_CHECKOUT = "checkout:"
SUFFIXES = (
    *(".py", ".pyc", ".c", ".cpp", ".cu", ".cuh", ".h"),
    *(".json", ".yaml", ".yml", ".toml", ".ini", ".cfg", ".gin"),
)
_CACHES = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "STEPLAB_WORKER_GROUP",
    "STEPLAB_SCRIPT",
)
_GENERATED = ("_remote_module", "torch._inductor.runtime.compile_tasks.")
_OWN = f"{Path(__file__).parents[1]}{os.sep}"
_PYTHON = f"{Path(os.__file__).parent}{os.sep}"


class _Recorder:
    def __init__(self, target: Path) -> None:
        self._target = target
        self._seen: set[str] = set()
        self._listed: set[str] = set()
        self._attempted: list[tuple[str, Sequence[str] | None]] = []
        self.read: set[str] = set()
        self.written: set[str] = set()
        # Installed libraries that the fork server imported are tracked by version, not by file.
        self._known = {"steplab", "__main__", *sys.stdlib_module_names}
        self._known |= {n for n in list(sys.modules) if "." not in n and _is_installed(_file_of(n))}

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> None:
        """Only records the attempt, because a module whose import fails is not in sys.modules."""
        self._attempted.append((name, None if path is None else list(path)))

    def flush(self) -> None:
        attempted, self._attempted = self._attempted, []
        for name, path in attempted:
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
            kept = (_marked(file) for file in files if not file.startswith(caches))
            names = b"".join(os.fsencode(file) + b"\0" for file in kept)
            with self._target.open("ab", buffering=0) as target:
                target.write(names)

    def opening(self, real: Callable[..., Any], /, file: Any, *args: Any, **keys: Any) -> Any:
        opened = real(file, *args, **keys)
        name = "" if isinstance(file, int) else str(Path(os.fsdecode(file)).absolute())
        is_source = name.lower().endswith(SUFFIXES)
        if is_source and not _is_installed(name) and not name.startswith(_OWN):
            with suppress(ValueError):
                name = source_from_cache(name) if name.endswith(".pyc") else name
            (self.written if opened.writable() else self.read).add(name)
        return opened


_recorder: _Recorder | None = None


def begin(log: Path) -> None:
    """Starts recording, if the coordinator has asked for it by creating a list beside this log."""
    global _recorder
    target = log.with_suffix(LIST_SUFFIX)
    _recorder = _Recorder(target) if target.exists() else None
    if _recorder:
        sys.meta_path.insert(0, _recorder)


def flush() -> None:
    if _recorder:
        with suppress(OSError):  # the workload may have removed its working folder
            _recorder.flush()


def add(files: Iterable[str]) -> None:
    """Records files that were loaded in some other way."""
    if _recorder:
        _recorder.read.update(files)
        flush()


def watch() -> Callable[[], None]:
    """Records the files that are opened, such as configs, until the returned function is called."""
    if _recorder is None:
        return lambda: None
    modules: list[Any] = [builtins, io, sys.modules["_io"]]  # the import system uses the last
    wrappers = [partial(_recorder.opening, module.open) for module in modules]
    for module, wrapper in zip(modules, wrappers, strict=True):
        module.open = wrapper

    def stop() -> None:
        for module, wrapper in zip(modules, wrappers, strict=True):
            if module.open is wrapper:
                module.open = wrapper.args[0]

    return stop


def watched(function: Callable[..., T], *args: Any) -> T:
    """Calls the function and records the files it opens, such as configs and scripts."""
    stop = watch()
    try:
        return function(*args)
    finally:
        stop()
        flush()  # now, since a worker that hangs or crashes gets no later chance


def listed_in(target: Path) -> set[Path]:
    """The files in a list, those of checkouts included."""
    names = map(os.fsdecode, target.read_bytes().split(b"\0"))
    return {Path(os.path.normpath(name.removeprefix(_IN_CHECKOUT))) for name in names if name}


def _marked(file: str) -> str:
    checkout = os.environ.get(CHECKOUT_VARIABLE)
    return _IN_CHECKOUT + file if checkout and file.startswith(checkout + os.sep) else file


def _file_of(module: str) -> str:
    try:  # not getattr, which makes a lazy module import all that it has
        file = object.__getattribute__(sys.modules.get(module), "__dict__").get("__file__")
    except AttributeError:
        return ""
    return file if isinstance(file, str) and file.startswith(os.sep) else ""


def _is_installed(file: str) -> bool:
    return file.startswith(_PYTHON) or "/site-packages/" in file or "/dist-packages/" in file


def _native_libraries(files: set[str]) -> set[str]:
    """Loaded .so files beside the user's code. A rebuild changes these and no Python module."""
    folders = {Path.cwd(), *(Path(f).parent for f in files if f and not _is_installed(f))}
    within = tuple(f"{folder}{os.sep}" for folder in folders)
    mapped = {each.path for each in system.mapped_files(os.getpid()) if each.path.endswith(".so")}
    return {file for file in mapped if file.startswith(within) and not _is_installed(file)}


def _caches() -> tuple[str, ...]:
    """Where compilers write the modules that they then load."""
    usual = ("~/.triton", "~/.cache/torch_extensions")
    folders = [*map(os.path.expanduser, usual), *filter(None, map(os.environ.get, _CACHES))]
    inductor = str(Path(tempfile.gettempdir(), "torchinductor_"))
    return inductor, *(f"{Path(folder).absolute()}{os.sep}" for folder in folders)

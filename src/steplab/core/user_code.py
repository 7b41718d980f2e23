"""Finds the user's own code from `file.py:name` or `package.module:name`."""

import hashlib
import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from steplab.core.errors import InputError, unknown


def is_python_file(name: str) -> bool:
    return name.lower().endswith(".py")


def load_object(text: str) -> Any:
    """Imports the named object. A syntax error in the user's code becomes an InputError; other
    exceptions propagate."""
    where, _, name = text.rpartition(":")
    if not where or not name:
        raise InputError(f"expected file.py:name or package.module:name, not {text!r}")
    try:
        module = _load_file(Path(where)) if is_python_file(where) else _load_module(where)
    except SyntaxError as error:
        raise InputError(f"{error.filename}, line {error.lineno}: {error.msg}") from None
    if not hasattr(module, name):
        public = [key for key, item in vars(module).items() if _is_own(key, item, module)]
        raise InputError(f"{where}: {unknown('name', name, public)}")
    return getattr(module, name)


def _is_own(key: str, item: object, module: ModuleType) -> bool:
    home = getattr(item, "__module__", None)
    return not key.startswith("_") and home in (module.__name__, "steplab.core.workload")


def _load_module(name: str) -> ModuleType:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"{name!r} is neither a .py file nor the name of a module")
    # The `steplab` command, unlike `python`, does not put the working folder on the path.
    _add_to_path(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            raise InputError(f"no module named {error.name!r}") from None
        raise


def _load_file(path: Path) -> ModuleType:
    if not path.expanduser().is_file():
        raise InputError(f"no such file: {path}")
    path = path.expanduser().resolve()
    _add_to_path(path.parent, first=True)  # so that it can import the files beside it
    name = _module_name(path)
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Cached bytecode is matched by whole seconds and size, so it can hide a quick edit.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _module_name(path: Path) -> str:
    """The file's stem if `import` finds it by that name, since spawned DataLoader workers must
    import it. Otherwise a unique name."""
    if path.stem.isidentifier() and path.stem != "__main__":
        found = importlib.util.find_spec(path.stem)
        if found and found.origin and Path(found.origin).resolve() == path:
            return path.stem
    return f"steplab_file_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"


def _add_to_path(folder: Path, first: bool = False) -> None:
    if str(folder) not in sys.path:
        sys.path.insert(0 if first else len(sys.path), str(folder))

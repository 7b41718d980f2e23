"""The list of built-in models, and the checks of a workload's name that need no torch.

Each TOML file in this folder holds one family, with a table per model whose keys are the fields of
`ZooEntry`. To add a model, add a table.
"""

import ast
import copy
import functools
import importlib.machinery
import importlib.util
import os
import sys
import tomllib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from steplab.core.errors import InputError, nearest
from steplab.core.user_code import is_python_file

SOURCES = {
    "torchvision": "steplab.zoo.vision:named",
    "timm": "steplab.zoo.timm_models:named",
    "hf": "steplab.zoo.huggingface:named",
    "torchbench": "steplab.zoo.torchbench:named",
}
"""For each prefix, the builder that is given the rest of the name."""

EXTRAS = {"diffusers": "diffusers", "graphs": "torch_geometric"}
"""For each of steplab's extras that a model may need, the package that it installs."""

_FORMS = (
    "a zoo name, file.py:function, package.module:function, torchvision:NAME, timm:NAME, hf:ID, "
    "torchbench:NAME"
)


@dataclass(frozen=True, kw_only=True)
class ZooEntry:
    """One model of the zoo."""

    name: str
    suites: tuple[str, ...] = ()
    source: str
    """Where the architecture comes from, as in "torchvision resnet50"."""
    near: bool = False
    """Whether it only approximates the model of this name in PyTorch's benchmarks."""
    parameters: int
    """The number of parameters at full size."""
    builder: str
    """`module:function`, which returns the Workload. Users may set its keyword-only parameters."""
    full: dict[str, Any] = field(default_factory=dict)
    """The builder's arguments at full size."""
    tiny: dict[str, Any]
    """What differs from `full` in the tiny form. Tables are merged key by key."""
    imports: tuple[str, ...] = ()
    """Slow modules that the builder imports only when it is called."""
    extra: str | None = None
    """The key in `EXTRAS` of the optional package that the builder needs."""
    sharders: bool = False
    """Whether it shards its embedding tables over the ranks, as the setup key `sharder` says. The
    ranks then differ in work and memory, and `dp` cannot be combined with FSDP or a pipeline."""

    @property
    def installed(self) -> bool:
        """Whether the library that it comes from is installed. Imports nothing."""
        return self.extra is None or importlib.util.find_spec(EXTRAS[self.extra]) is not None

    def arguments(self, size: str) -> dict[str, Any]:
        """A fresh copy of the builder's arguments for `full` or `tiny`."""
        return _merged(self.full, self.tiny if size == "tiny" else {})


@functools.cache
def entries() -> dict[str, ZooEntry]:
    """The zoo's models, by name."""
    found: dict[str, ZooEntry] = {}
    for path in sorted(Path(__file__).parent.glob("*.toml")):
        for name, table in tomllib.loads(path.read_text(encoding="utf-8")).items():
            if name in found:
                raise ValueError(f"{path.name} defines {name} a second time")
            lists = {key: tuple(table.get(key, ())) for key in ("suites", "imports")}
            found[name] = ZooEntry(name=name, **table | lists)
    return dict(sorted(found.items(), key=lambda item: item[0].lower()))


def check_name(name: str) -> None:
    """Refuses a name that cannot be a workload. Imports and runs nothing."""
    if name in entries():
        return
    prefix, colon, rest = name.partition(":")
    if prefix in SOURCES:
        if not rest.strip():
            raise InputError(f"{name!r} names no model; write {prefix}:NAME")
    elif is_python_file(name):
        raise InputError(f"{name} needs the name of a function, as in {name}:workload")
    elif not colon:
        raise _unknown_name(name)
    else:
        _check_user_workload(name)


def modules_for(name: str) -> list[str]:
    """The slow modules that a workload needs, for the fork server to import in advance."""
    if entry := entries().get(name):
        return [entry.builder.partition(":")[0], *entry.imports] if entry.installed else []
    builder = SOURCES.get(name.partition(":")[0])
    return [builder.partition(":")[0]] if builder else []


def has_sizes(name: str) -> bool:
    """Whether --size may change the workload.

    For a user's function this is true, unless its source shows that it has no `size` parameter.
    """
    if name in entries():
        return True
    if name.partition(":")[0] in SOURCES:
        return False
    place, _, function = name.rpartition(":")
    path = Path(place if is_python_file(place) else place.replace(".", "/") + ".py")
    try:
        statements = ast.parse(path.expanduser().read_bytes()).body
    except (OSError, SyntaxError, ValueError):
        return True
    for node in reversed(statements):
        match node:
            case ast.FunctionDef(name=found, args=args) if found == function:
                return any(each.arg == "size" for each in args.args + args.kwonlyargs)
            case ast.Assign([ast.Name(found)], ast.Call(made)) if found == function:
                return not ast.unparse(made).endswith("Workload")
    return True


def has_sharders(name: str) -> bool | None:
    """Whether the setup key `sharder` applies. None for a user's workload: load it to find out."""
    if entry := entries().get(name):
        return entry.sharders
    return False if name.partition(":")[0] in SOURCES else None


def _merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    merged = copy.deepcopy(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if both_tables else copy.deepcopy(value)
    return merged


def _unknown_name(name: str) -> InputError:
    if "/" in name or name.endswith(".json"):
        return InputError(f"unknown workload {name!r}; did you mean 'hf:{name}'?")
    guess = nearest(name, entries())
    hint = f"did you mean {guess!r}? A" if guess else "a"
    return InputError(f"unknown workload {name!r}; {hint} workload is one of: {_FORMS}")


def _check_user_workload(name: str) -> None:
    place, _, function = name.rpartition(":")
    if is_python_file(place):
        _check_file(Path(place).expanduser())
    elif not _importable(place):
        prefix, _, rest = name.partition(":")
        guess = "hf" if prefix.lower() in ("huggingface", "transformers") else None
        if guess := guess or nearest(prefix, SOURCES):
            raise InputError(f"unknown source or module {prefix!r}; did you mean '{guess}:{rest}'?")
        raise InputError(f"there is no module {place!r}; a workload is one of: {_FORMS}")
    if not function.isidentifier():
        raise InputError(f"{name!r} needs the name of a function, as in {place}:workload")


def _check_file(path: Path) -> None:
    if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        return
    guess = nearest(path.name, (other.name for other in path.parent.glob("*.py")))
    hint = f"; did you mean {str(path.with_name(guess))!r}?" if guess else ""
    raise InputError(f"there is no file {str(path)!r}{hint}")


def _importable(module: str) -> bool:
    """Looks for the top package only, because finding a submodule runs its parents."""
    if not all(part.isidentifier() for part in module.split(".")):
        return False
    top = module.partition(".")[0]
    if module == "transformers":  # Installed, but whoever writes this means hf:.
        return False
    here = importlib.machinery.PathFinder.find_spec(top, [str(Path.cwd())])
    return bool(top in sys.modules or here or importlib.util.find_spec(top))

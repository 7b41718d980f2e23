"""Maps model names in PyTorch's benchmark files to workloads. Imports neither torch nor timm."""

import difflib
import functools
import importlib.util
import re
from pathlib import Path

from steplab.core.errors import InputError
from steplab.core.user_code import is_python_file
from steplab.run.cases.pytorch_names import SUITE_OF
from steplab.zoo import catalogue
from steplab.zoo.catalogue import checkout

_SUITE_OF_PREFIX = {
    "timm": "timm",
    "hf": "huggingface",
    "torchvision": "torchbench",
    "torchbench": "torchbench",
}
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def bare(name: str) -> str:
    """The name as PyTorch's files write it: without a prefix such as `timm:`."""
    prefix, _, rest = name.partition(":")
    return rest.strip() if rest and prefix in catalogue.SOURCES else name


def is_unbuilt(name: str) -> bool:
    """Whether it is one of PyTorch's models that the zoo lacks."""
    return name in SUITE_OF and name not in catalogue.entries()


def is_known(name: str) -> bool:
    return name in catalogue.entries() or name in SUITE_OF or _in_timm(name) or _in_checkout(name)


def source_of(name: str) -> str | None:
    """For a listed name that is not in the zoo: the `timm:` or `hf:` workload to try, if any."""
    if name in catalogue.entries() or ":" in name:
        return None
    if _HUB_ID.fullmatch(name) and not is_python_file(name):
        return f"hf:{name}"
    return f"timm:{name}" if name not in SUITE_OF and _in_timm(name) else None


def suite_of(name: str, selected: list[str]) -> str | None:
    """The suite whose defaults apply. For a model in several, a selected suite is preferred."""
    if entry := catalogue.entries().get(name):
        return min(entry.suites, key=lambda suite: suite not in selected, default=None)
    prefix, colon, _ = name.partition(":")
    return _SUITE_OF_PREFIX.get(prefix) if colon else SUITE_OF.get(name)


def near_match(name: str) -> str | None:
    """The known name that this is likely a misspelling of."""
    for known in ([*catalogue.entries(), *SUITE_OF], _timm_names()):
        by_lower = {other.lower(): other for other in known}
        if close := difflib.get_close_matches(name.lower()[:100], by_lower, n=1, cutoff=0.7):
            return by_lower[close[0]]
    return None


def _in_checkout(name: str) -> bool:
    try:
        return name in checkout.find().models()
    except InputError:
        return False


def _in_timm(name: str) -> bool:
    return name.partition(".")[0] in _timm_names()


@functools.cache
def _timm_names() -> frozenset[str]:
    """Read from timm's source, because importing it takes seconds."""
    spec = importlib.util.find_spec("timm")
    if spec is None or spec.origin is None:
        return frozenset()
    names: set[str] = set()
    for path in (Path(spec.origin).parent / "models").glob("[!_]*.py"):
        text = path.read_text(encoding="utf-8")
        names.update(re.findall(r"\n@register_model\s+def (\w+)", text))
        for old in re.findall(r"\nregister_model_deprecations\(([^}]*)", text):
            names.update(re.findall(r"""["'](\w+)["']\s*:""", old))
    return frozenset(names)

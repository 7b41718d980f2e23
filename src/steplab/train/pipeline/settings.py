"""The Python values that a graph took for fixed. When one changes, it is recorded anew.

Watched are the modules' own attributes, modes and hooks, whether each weight is trained, and the
globals and closure of the user's functions, each down to the plain values in a container or object.
"""

from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from steplab.spec.errors import Unsupported
from steplab.train.batches import map_tensors, tensors_in
from steplab.train.pipeline import calls, torch_private
from steplab.train.pipeline.graph import Site

if TYPE_CHECKING:
    from steplab.train.pipeline.tracer import Tracer

_SCALARS = frozenset((bool, int, float, str, type(None)))
_MODULE_S_OWN = frozenset(vars(nn.Module())) - {"training"}
_LONGEST = 64


class Settings:
    def __init__(self, model: nn.Module, loss: Any, tracer: "Tracer", whole: set[str]) -> None:
        inside = {inner for name in whole for inner in model.get_submodule(name).modules()}
        self._modules = [module for module in model.modules() if module not in inside]
        self._attributes = [
            (vars(module), name)
            for module in self._modules
            for name in vars(module).keys() - _MODULE_S_OWN
            if (module, name) not in tracer.assigned and not isinstance(vars(module)[name], list)
        ]
        self._model = model
        self._variables = list(_variables(loss, tracer))
        self._variables_then = self._read_variables()
        self._then = self._read()

    def hold(self) -> bool:
        return self._read() == self._then

    def changed_variables(self) -> Iterator[tuple[str, Site]]:
        now = zip(self._variables, self._variables_then, self._read_variables(), strict=True)
        return ((name, site) for (name, site, _), old, new in now if old != new)

    def _read_variables(self) -> list[Any]:
        return [_summary(read()) for _, _, read in self._variables]

    def _read(self) -> list[Any]:
        return [
            [
                _summary(attributes.get(name), objects=False)
                for attributes, name in self._attributes
            ],
            [torch_private.hook_counts(module) for module in self._modules],
            [weight.requires_grad for weight in self._model.parameters()],
            self._read_variables(),
        ]


def _variables(loss: Any, tracer: "Tracer") -> Iterator[tuple[str, Site, Callable[[], Any]]]:
    for code, (scope, site) in tracer.code.items():
        if "-packages" not in code.co_filename:
            for name in scope.keys() & code.co_names:
                yield name, site, lambda scope=scope, name=name: scope.get(name)  # type: ignore[misc]
    forwards = {type(module).forward for module in tracer.modules}
    for function in (loss, *forwards):
        if isinstance(function, FunctionType) and function.__code__ in tracer.code:
            cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
            site = tracer.code[function.__code__][1]
            for name, cell in cells:
                yield name, site, lambda cell=cell: cell.cell_contents  # type: ignore[misc]


def _summary(value: Any, objects: bool = True, depth: int = 2) -> Any:
    if type(value) in _SCALARS:
        return value if value == value else "nan"
    if isinstance(value, Tensor):
        return id(value)
    if not depth or isinstance(value, ModuleType | type | nn.Module | FunctionType):
        return None
    if objects and hasattr(value, "__dict__") and not isinstance(value, dict):
        value = vars(value)
    if isinstance(value, dict | list | tuple):
        items = value.values() if isinstance(value, dict) else value
        return (
            len(items)
            if len(items) > _LONGEST
            else [_summary(item, objects, depth - 1) for item in items]
        )
    return None


def form_of(batch: Any) -> str:
    """All of a batch but its tensors' values. Batches of one form can share a graph."""
    if not calls.is_plain(list(calls.others_in(batch))):
        kinds = {type(leaf).__name__ for leaf in calls.others_in(batch) if not calls.is_plain(leaf)}
        raise Unsupported(
            f"a pipeline cannot look inside the batch's {', '.join(sorted(kinds))}; "
            "pass its tensors in a tuple, a dict or a dataclass"
        )
    layouts = [
        (t.shape, t.dtype, t.requires_grad, t.is_sparse or t.stride()) for t in tensors_in(batch)
    ]
    return f"{layouts} {map_tensors(lambda _: 0, batch)}"

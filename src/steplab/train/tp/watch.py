"""Refuses a pass that leaves the path on which the plan was proved, unless that is harmless.

The plan is right for the calls of the trial pass. Another batch, or a changed attribute, may lead
the model to other calls, and a mean over a split dimension would go wrong without an error.
Following a pass costs time, so only the first one of each kind is followed.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from steplab.core.errors import Unsupported
from steplab.train.batches import items_of, tensors_in
from steplab.train.tp.edits import attention_arguments
from steplab.train.tp.graph import Site, calling_site, flatten, name_of
from steplab.train.tp.plan import ProvedCalls
from steplab.train.tp.recording import tensors_of
from steplab.train.tp.rules.arithmetic import ATTENTION, DROPOUTS, ELEMENTWISE

_MOVES = """
    view reshape view_as reshape_as flatten unflatten squeeze unsqueeze transpose permute mT expand
    repeat repeat_interleave getitem unbind chunk split cat stack view_as_real view_as_complex
"""
_HARMLESS = {*ELEMENTWISE.split(), *DROPOUTS, *_MOVES.split(), "matmul", "bmm", "einsum"}
_READS_FIRST_ONLY = {"to", "type_as", "view_as", "reshape_as"}
_SCALARS = (bool, int, float, str, type(None))


class PassWatch:
    def __init__(self, model: nn.Module, proved: ProvedCalls) -> None:
        self._proved = proved
        self._attributes = [
            (vars(module), name)
            for module in model.modules()
            for name, value in vars(module).items()
            if type(value) in _SCALARS
        ]
        self._passed: set[Hashable] = set()

    def run(self, loss: Callable[..., Any], model: nn.Module, batch: Any) -> Any:
        kind = _kind_of(batch), tuple([_rough(own.get(name)) for own, name in self._attributes])
        if kind in self._passed:
            return loss(model, batch)
        with _WatchedCalls(self._proved) as calls:
            result = loss(model, batch)
        for tensor in tensors_in(result):
            if tensor in calls.doubtful:
                raise _refusal(calls.doubtful[tensor], "may be wrong")
        self._passed.add(kind)
        return result


def _rough(value: Any) -> Any:
    """Counters and lengths count by their order of magnitude, so that there are few kinds."""
    if type(value) is int:
        return value.bit_length()
    if type(value) is float:
        return value == 0
    return value if type(value) in (bool, str) else type(value)


def _kind_of(batch: Any) -> Hashable:
    if isinstance(batch, Tensor):
        return () if batch.is_nested else tuple(map(_rough, batch.shape))
    items = items_of(batch)
    if items is None:
        return str if isinstance(batch, str) else _rough(batch)  # it may be a sample's text
    # The items of a list have no keys of their own, so that its length makes no other kind.
    return frozenset((type(key) is str and key, _kind_of(item)) for key, item in items.items())


def _refusal(call: str, outcome: str) -> Unsupported:
    return Unsupported(
        f"{call} {outcome} on a tensor that tp has split, since the trial pass took another path; "
        "let Workload.model and Workload.batch take this path from the start, or try "
        "sequence_parallel false and a Workload.tp_plan without these layers"
    )


class _WatchedCalls(TorchFunctionMode):
    """Only a doubtful result that reaches the loss counts, so a hook may log what it likes."""

    def __init__(self, proved: ProvedCalls) -> None:
        super().__init__()
        self._proved, self._parts = proved, WeakIdKeyDictionary()
        self.doubtful = WeakIdKeyDictionary()
        """The call to blame, for each tensor that may be wrong."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if torch.compiler.is_compiling():  # the model compiles a part of itself
            return func(*args, **kwargs)
        given = tensors_of((args, kwargs))[: 1 if name in _READS_FIRST_ONLY else None]
        blamed = next((self.doubtful[each] for each in given if each in self.doubtful), None)
        is_part = getattr(func, "returns_part", None)
        site = None
        if is_part is None:
            is_part = not name.startswith("new") and any(each in self._parts for each in given)
            site = calling_site() if is_part else None
        try:
            result = func(*args, **kwargs)
        except RuntimeError as error:
            is_new = site is not None and (name == ATTENTION or not self._is_proved(site))
            if site and is_new and not isinstance(error, torch.OutOfMemoryError):
                raise _refusal(_describe(name, site), f"fails ({error})") from error
            raise
        outputs = given[:1] if name == "setitem" else tensors_of(result)
        if site and outputs and not self._is_safe(name, site, given, args, kwargs):
            blamed = blamed or _describe(name, site)
        for tensor in outputs:
            if is_part:
                self._parts[tensor] = True
            if blamed:
                self.doubtful[tensor] = blamed
        return result

    def _is_proved(self, site: Site) -> bool:
        return site in self._proved.sites or site[0] in self._proved.layers

    def _is_safe(self, name: str, site: Site, given: list[Tensor], args: Any, kwargs: Any) -> bool:
        if name == ATTENTION:
            mask = attention_arguments(*args, **kwargs)[0][3]
            return self._proved.learned_mask or not self._gets_partial_gradient(mask)
        if self._is_proved(site):
            return True
        if any(map(self._gets_partial_gradient, given)):
            return False
        if name == "softmax":  # over the keys, as in attention without the fused kernel
            dim = args[1] if len(args) > 1 else kwargs.get("dim")
            return given[0].ndim > 3 and dim in (-1, given[0].ndim - 1)
        if name in ("view", "reshape"):  # beside a whole size, -1 would take up the difference
            return -1 not in flatten((args[1:], kwargs))[:-1]
        return name in _HARMLESS

    def _gets_partial_gradient(self, operand: Any) -> bool:
        return isinstance(operand, Tensor) and operand.requires_grad and operand not in self._parts


def _describe(name: str, site: Site) -> str:
    return f"{name} in {site[0]}, line {site[1]},"

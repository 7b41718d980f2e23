"""How each torch call runs on split positions.

A rule gives exactly the values of the call on whole tensors, or raises `NoSplitRule`. What it
decides depends only on what all ranks know, so they all communicate, or refuse, together.
"""

from functools import cache
from types import FunctionType
from typing import Any

from torch import Tensor

from steplab.train.parallel.positions.refusal import MIXES, UNKNOWN, NoSplitRule
from steplab.train.parallel.positions.rules import (  # noqa: F401  (they register their rules)
    attention,
    attributes,
    dimensions,
    indexing,
    layers,
    losses,
    pointwise,
    products,
    views,
)
from steplab.train.parallel.positions.rules.table import RULES, Rule, rule
from steplab.train.parallel.positions.split_tensor import SplitTensor, TorchCall, whole_of

_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}


def run(call: TorchCall) -> Any:
    if call.kwargs.get("out") is not None:
        raise NoSplitRule("it writes to an `out` argument; use its result instead")
    target = call.args[0] if call.writes and call.args else None
    if isinstance(target, Tensor) and not isinstance(target, SplitTensor):
        return call.on(whole_of)  # every rank has the target, and must make the whole change
    try:
        return _rule_for(call)(call)
    except NoSplitRule:
        split = [each for each in call.tensors if isinstance(each, SplitTensor)]
        if target is not None or any(t.is_floating_point() or t.is_complex() for t in split):
            raise
    return call.on(whole_of)  # indices and masks are small, and have no gradient


def _rule_for(call: TorchCall) -> Rule:
    if getattr(call.func, "per_token", False):
        return layers.per_token
    if getattr(call.func, "__name__", "") in ("__get__", "__set__"):
        return RULES.get(call.name, attributes.attribute)
    # Another library's function may have the name of one of torch's.
    module = getattr(call.func, "__module__", None) or "torch"
    if module.partition(".")[0] != "torch" or module.startswith("torch._ops"):
        raise NoSplitRule(UNKNOWN)
    if found := RULES.get(call.name):
        return found
    if pointwise.is_tagged(call.name):
        return pointwise.pointwise
    raise NoSplitRule(MIXES if call.name in _RECURRENT else UNKNOWN)


@rule("multi_head_attention_forward")
def _run_its_body(call: TorchCall) -> Any:
    """For a function that torch writes in Python, from calls that have rules."""
    return _without_dispatch(call.func)(*call.args, **call.kwargs)


@cache
def _without_dispatch(function: Any) -> Any:
    scope = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, function.__name__, function.__defaults__)

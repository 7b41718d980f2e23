"""The optimizers of a step: the setup's, else the workload's, else AdamW."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import compress
from typing import Any

from torch import Tensor, nn, optim

from steplab.core.errors import InputError, Unsupported
from steplab.core.workload import Workload
from steplab.train import torch_private
from steplab.train.lamb import Lamb
from steplab.train.muon import muon_with_adamw

# Rates at which real models stay finite without warm-up.
_NAMED: dict[str, Callable[[list[nn.Parameter]], optim.Optimizer]] = {
    "sgd": partial(optim.SGD, lr=1e-3),
    "adam": partial(optim.Adam, lr=1e-4),
    "adamw": partial(optim.AdamW, lr=1e-4),
    "adamw-fused": partial(optim.AdamW, lr=1e-4, fused=True),
    "lamb": partial(Lamb, lr=1e-3),
}


def build_optimizers(
    workload: Workload,
    name: str | None,
    model: nn.Module,
    given: Mapping[str, nn.Parameter] | None = None,
) -> list[optim.Optimizer]:
    """`name` is the setup's `optimizer` key. `given` has, by name, what to step in place of the
    model's parameters, such as their masters."""
    stepped = {p: (given or {}).get(key, p) for key, p in model.named_parameters()}
    build = _from_model(workload, name)
    if build is None:
        return [_from_parameters(workload, name, list(stepped.values()))]
    with _showing(model, stepped):
        built = build(model)
    optimizers = list(built) if isinstance(built, Sequence | Iterator) else [built]
    if not optimizers:
        raise InputError("Workload.optimizers returned no optimizer")
    if len(set(map(id, optimizers))) < len(optimizers):
        raise InputError("Workload.optimizers returned the same optimizer twice")
    return [_checked(each, "optimizers must return an optimizer or a list") for each in optimizers]


def timed_optimizers(
    workload: Workload, name: str | None, model: nn.Module, copies: Mapping[str, nn.Parameter]
) -> list[optim.Optimizer]:
    """Optimizers for copies of some of the model's weights, which a pipeline times. It is AdamW if
    the workload's cannot do without the others."""
    own = set[Tensor](copies.values())
    with suppress(Exception):  # a real error recurs when the whole model's optimizers are built
        if _from_model(workload, name):
            optimizers = build_optimizers(workload, name, model, copies)
            for optimizer in optimizers:
                keep_only(optimizer, own)
            return optimizers
        optimizer = _from_parameters(workload, name, list(copies.values()))
        if own.issuperset(members(optimizer)):
            return [optimizer]
    return [_from_parameters(workload, "adamw", list(copies.values()))]


def _from_model(workload: Workload, name: str | None) -> Callable[[nn.Module], Any] | None:
    if name == "muon":
        return partial(muon_with_adamw, lr=1e-4)
    return None if name else workload.optimizers


@contextmanager
def _showing(model: nn.Module, stepped: Mapping[Any, nn.Parameter]) -> Iterator[None]:
    """Temporarily puts the tensors to step into the model. Replacing them in the groups afterwards
    would miss whatever else an optimizer has made of them."""
    tables = [torch_private.tensor_tables(module)[0] for module in model.modules()]
    changed = [
        (table, key, p)
        for table in tables
        for key, p in table.items()
        if stepped.get(p, p) is not p
    ]
    try:
        for table, key, parameter in changed:
            table[key] = stepped[parameter]
        yield
    finally:
        for table, key, parameter in changed:
            table[key] = parameter


def _from_parameters(
    workload: Workload, name: str | None, parameters: list[nn.Parameter]
) -> optim.Optimizer:
    """Frozen parameters are among those given."""
    build = _NAMED[name] if name else workload.optimizer or _NAMED["adamw"]
    try:
        optimizer = build(list(parameters))
    except ValueError:  # Muon, for example, rejects a frozen bias
        if all(parameter.requires_grad for parameter in parameters):
            raise
        optimizer = build([parameter for parameter in parameters if parameter.requires_grad])
    return _checked(optimizer, "optimizer must return an optimizer")


def _checked(optimizer: Any, rule: str) -> optim.Optimizer:
    if not isinstance(optimizer, optim.Optimizer):
        raise InputError(f"Workload.{rule}, not {type(optimizer).__name__}")
    if isinstance(optimizer, optim.LBFGS):
        raise Unsupported("LBFGS runs the model many times in one step; try another optimizer")
    return optimizer


def members(optimizer: optim.Optimizer) -> list[Tensor]:
    """The tensors of all its groups."""
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def allow_regrouping(optimizer: optim.Optimizer, frozen: Mapping[Any, Tensor]) -> None:
    """Lets `add_param_group` move these frozen parameters out of their current groups.

    A script can then give a weight its own group when it unfreezes it. `frozen` maps what a
    script may pass to what the optimizer holds for it.
    """
    reference = weakref.ref(optimizer)  # a cycle would keep its state in memory

    def add_param_group(param_group: dict[str, Any]) -> None:
        own: Any = reference()
        given = param_group["params"]
        if not isinstance(given, set):  # torch itself rejects a set
            given = param_group["params"] = [given] if isinstance(given, Tensor) else list(given)
        named = {each[1] if isinstance(each, tuple) else each for each in given}
        taken = {frozen[tensor] for tensor in named if tensor in frozen}
        state = {tensor: own.state[tensor] for tensor in taken if tensor in own.state}
        keep_only(own, {*members(own), *own.state} - taken)
        type(own).add_param_group(own, param_group)
        own.state.update(state)

    if frozen:
        vars(optimizer)["add_param_group"] = add_param_group


def keep_only(optimizer: optim.Optimizer, kept: Collection[Tensor]) -> None:
    """Removes all other parameters. Empty groups stay, so that all ranks have the same groups."""
    for group in optimizer.param_groups:
        wanted = [parameter in kept for parameter in group["params"]]
        for key in group.keys() & {"params", "param_names"}:
            group[key] = list(compress(group[key], wanted))
    for parameter in [parameter for parameter in optimizer.state if parameter not in kept]:
        del optimizer.state[parameter]


def needs_dense_gradient(optimizers: Sequence[optim.Optimizer], tensor: Tensor) -> bool:
    """Whether the tensor is in one of the usual optimizers that take dense gradients only."""
    return any(
        isinstance(optimizer, optim.Adam | optim.AdamW) and tensor in set(members(optimizer))
        for optimizer in optimizers
    )

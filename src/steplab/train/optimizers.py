"""The optimizer of a step: the setup's, else the workload's, else AdamW."""

import weakref
from collections.abc import Callable, Collection
from functools import partial
from itertools import compress
from typing import Any

from torch import Tensor, nn, optim

from steplab.core.errors import InputError, Unsupported
from steplab.core.workload import Workload
from steplab.train.lamb import Lamb

# Rates at which real models stay finite without warm-up.
_NAMED: dict[str, Callable[[list[nn.Parameter]], optim.Optimizer]] = {
    "sgd": partial(optim.SGD, lr=1e-3),
    "adam": partial(optim.Adam, lr=1e-4),
    "adamw": partial(optim.AdamW, lr=1e-4),
    "adamw-fused": partial(optim.AdamW, lr=1e-4, fused=True),
    "lamb": partial(Lamb, lr=1e-3),
}


def build_optimizer(
    workload: Workload, name: str | None, parameters: list[nn.Parameter]
) -> optim.Optimizer:
    """`name` is the setup's `optimizer` key. Frozen parameters are among those given."""
    build = _NAMED[name] if name else workload.optimizer or _NAMED["adamw"]
    try:
        optimizer = build(list(parameters))
    except ValueError:  # Muon, for example, rejects a frozen bias
        if all(parameter.requires_grad for parameter in parameters):
            raise
        optimizer = build([parameter for parameter in parameters if parameter.requires_grad])
    if not isinstance(optimizer, optim.Optimizer):
        raise InputError(
            f"Workload.optimizer must return an optimizer, not {type(optimizer).__name__}"
        )
    if isinstance(optimizer, optim.LBFGS):
        raise Unsupported("LBFGS runs the model many times in one step; try another optimizer")
    return optimizer


def members(optimizer: optim.Optimizer) -> list[Tensor]:
    """The tensors of all its groups."""
    return [tensor for group in optimizer.param_groups for tensor in group["params"]]


def allow_regrouping(optimizer: optim.Optimizer, frozen: set[Tensor]) -> None:
    """Lets `add_param_group` move these frozen parameters out of their current groups.

    A script can then give a weight its own group when it unfreezes it.
    """
    reference = weakref.ref(optimizer)  # a cycle would keep its state in memory

    def add_param_group(param_group: dict[str, Any]) -> None:
        own: Any = reference()
        given = param_group["params"]
        if not isinstance(given, set):  # torch itself rejects a set
            given = param_group["params"] = [given] if isinstance(given, Tensor) else list(given)
        taken = frozen & {each[1] if isinstance(each, tuple) else each for each in given}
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


def refuses_sparse(optimizer: optim.Optimizer) -> bool:
    """Whether this is one of the usual optimizers that take dense gradients only."""
    return isinstance(optimizer, (optim.Adam, optim.AdamW))

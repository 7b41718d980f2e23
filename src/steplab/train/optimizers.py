"""The optimizer of a step: the setup's, else the workload's, else AdamW."""

from collections.abc import Callable, Collection
from functools import partial
from itertools import compress

from torch import Tensor, nn, optim

from steplab.spec.errors import InputError, Unsupported
from steplab.spec.workload import Workload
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
    """`name` is the setup's `optimizer` key."""
    build = _NAMED[name] if name else workload.optimizer or _NAMED["adamw"]
    optimizer = build(parameters)
    if not isinstance(optimizer, optim.Optimizer):
        raise InputError(
            f"Workload.optimizer must return an optimizer, not {type(optimizer).__name__}"
        )
    if isinstance(optimizer, optim.LBFGS):
        raise Unsupported("LBFGS runs the model many times in one step; try another optimizer")
    return optimizer


def keep_only(optimizer: optim.Optimizer, kept: Collection[Tensor]) -> None:
    """Takes all other parameters out. Every group stays, so all ranks have the same ones."""
    for group in optimizer.param_groups:
        wanted = [parameter in kept for parameter in group["params"]]
        for key in group.keys() & {"params", "param_names"}:
            group[key] = list(compress(group[key], wanted))
    for parameter in [parameter for parameter in optimizer.state if parameter not in kept]:
        del optimizer.state[parameter]


def refuses_sparse(optimizer: optim.Optimizer) -> bool:
    """Whether this is one of the usual optimizers that take dense gradients only."""
    return isinstance(optimizer, (optim.Adam, optim.AdamW))

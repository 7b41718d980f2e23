"""LAMB, from "Large Batch Optimization for Deep Learning" (You et al., 2019), algorithm 2.

`torch.optim` has no LAMB. This one also takes DTensors, and sums their norms over the ranks.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from steplab.train.parallel.shards import is_sharded, local_part
from steplab.train.torch_private import foreach


class Lamb(torch.optim.Optimizer):
    """Adam's direction, rescaled so that each tensor moves by `lr` times its own norm.

    A tensor whose weights or direction are all zero moves by the direction itself.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 0.01,
    ) -> None:
        if min(lr, eps, weight_decay) < 0 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError("LAMB needs lr, eps and weight_decay >= 0, and betas in [0, 1)")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient, without waiting for the device."""
        with torch.enable_grad():
            loss = closure() if closure else None
        for group in self.param_groups:
            if weights := [p for p in group["params"] if p.grad is not None]:
                directions = self._directions(weights, group)
                foreach("mul_", directions, _trust_ratios(weights, directions))
                foreach("add_", _parts(weights), directions, alpha=-float(group["lr"]))
        return loss

    def _directions(self, weights: list[Any], group: dict[str, Any]) -> list[Tensor]:
        beta1, beta2 = group["betas"]
        grads = [local_part(p.grad).to_dense() for p in weights]
        states = [self._advance(p) for p in weights]
        means = _parts(state["exp_avg"] for state in states)
        squares = _parts(state["exp_avg_sq"] for state in states)
        foreach("lerp_", means, grads, 1 - beta1)
        foreach("mul_", squares, beta2)
        foreach("addcmul_", squares, grads, grads, value=1 - beta2)

        # One temporary per weight: it holds the denominator, and then the direction.
        directions = list(foreach("div", squares, [1 - beta2 ** s["step"] for s in states]))
        foreach("sqrt_", directions)
        foreach("add_", directions, group["eps"])
        foreach("mul_", directions, [1 - beta1 ** s["step"] for s in states])
        foreach("reciprocal_", directions)
        foreach("mul_", directions, means)
        if group["weight_decay"]:
            foreach("add_", directions, _parts(weights), alpha=group["weight_decay"])
        return directions

    def _advance(self, weight: Tensor) -> dict[str, Any]:
        state = self.state[weight]
        if not state:
            state.update(
                step=0, exp_avg=torch.zeros_like(weight), exp_avg_sq=torch.zeros_like(weight)
            )
        state["step"] += 1
        return state


def _parts(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [local_part(tensor) for tensor in tensors]


def _trust_ratios(weights: list[Any], directions: list[Tensor]) -> list[Tensor]:
    norms = torch.stack(foreach("norm", [*_parts(weights), *directions])).view(2, -1)
    for group, sharded in _sharded_over(weights).items():
        squares = norms[:, sharded].double().square().contiguous()
        dist.all_reduce(squares, group=group)
        norms[:, sharded] = squares.sqrt().to(norms.dtype)
    weight_norms, direction_norms = norms
    defined = (weight_norms > 0) & (direction_norms > 0)
    return list(torch.where(defined, weight_norms / direction_norms, 1.0).unbind())


def _sharded_over(weights: list[Any]) -> dict[dist.ProcessGroup, list[int]]:
    """For each process group, the indices of the weights that are sharded over it."""
    found = defaultdict(list)
    for index, weight in enumerate(weights):
        for axis, placement in enumerate(weight.placements if is_sharded(weight) else ()):
            if not placement.is_replicate():
                found[weight.device_mesh.get_group(axis)].append(index)
    return found

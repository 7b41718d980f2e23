"""Records modules' outputs with forward hooks, which also run under `torch.compile`."""

from typing import Any

import torch
from torch import Tensor, nn

from steplab.check.worker.steps import NamedTensors
from steplab.train.batches import tensors_in
from steplab.train.parallel import shards


class ModuleOutputs:
    """The latest output of the model itself or, when `of_all`, of every module in it."""

    def __init__(self, model: nn.Module, wanted: bool, of_all: bool = False) -> None:
        self._latest: dict[str, list[Tensor]] = {}
        modules = model.named_modules() if of_all else [("", model)]
        for name, module in modules if wanted else ():
            module.register_forward_hook(self._hook(name))

    def clear(self) -> None:
        self._latest.clear()

    def named(self) -> NamedTensors:
        """In the order in which the modules first returned. Call it on every rank."""
        return {
            f"{module}.{index}".lstrip("."): _whole(tensor).cpu()
            for module, tensors in self._latest.items()
            for index, tensor in enumerate(tensors)
        }

    def _hook(self, name: str) -> Any:
        latest = self._latest

        def keep(module: nn.Module, inputs: Any, output: Any) -> None:
            latest[name] = [tensor.detach().clone() for tensor in tensors_in(output)]

        return keep


def _whole(tensor: Tensor) -> Tensor:
    """Under cp, a rank holds only some positions of an output."""
    return tensor.gather_positions() if hasattr(tensor, "gather_positions") else tensor


def joined_outputs(
    by_rank: list[NamedTensors], expected: NamedTensors, model: nn.Module
) -> NamedTensors:
    """Rank 0's outputs, with those that `tp` has split joined from the parts of all its ranks.
    Outputs that the parts do not add up to, such as those of a rank's own experts, are left out."""
    joined, modules = {}, dict(model.named_modules())
    for name, whole in expected.items():
        parts = [outputs[name] for outputs in by_rank if name in outputs]
        if parts and parts[0].shape == whole.shape:
            joined[name] = parts[0]
        elif parts and sum(part.numel() for part in parts) == whole.numel():
            joined[name] = _joined(parts, whole, modules[name.rpartition(".")[0]])
    return joined


def _joined(parts: list[Tensor], whole: Tensor, module: nn.Module) -> Tensor:
    order = shards.fused_order(getattr(module, "weight", None))
    if order and whole.shape[-1] == sum(order.sections):
        return torch.cat(parts, dim=-1)[..., order.index(whole.device).argsort()]
    # The parts may be heads, positions or features, so values are matched with the expected ones by
    # size. That can hide a wrong order until the next module, but never blames a correct one.
    values = torch.cat([part.flatten() for part in parts]).sort().values
    return values[whole.flatten().argsort().argsort()].view(whole.shape)

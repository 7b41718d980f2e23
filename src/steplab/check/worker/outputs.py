"""Records modules' outputs with forward hooks, which also run under `torch.compile`."""

from typing import Any

from torch import Tensor, nn

from steplab.check.worker.steps import NamedTensors
from steplab.train.batches import tensors_in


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

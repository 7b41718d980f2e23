"""Master weights: fp32 copies of fp16 weights, which the optimizer updates.

In fp16, Adam's epsilon and most of its second moments would round to zero. A frozen weight gets no
master until it has a gradient.
"""

from collections.abc import Sequence
from itertools import compress

import torch
from torch import Tensor, nn

from steplab.train import torch_private
from steplab.train.parallel import shards
from steplab.train.parameters import parameter_like


class MasterWeights:
    """The masters of the parameters that this rank holds."""

    def __init__(self) -> None:
        self.of: dict[Tensor, nn.Parameter] = {}
        self._versions: dict[Tensor, int] = {}
        self._norms: dict[Tensor, Tensor] = {}
        """Detects writes through `.data`, which change a weight's norm but not its version."""

    def add(self, parameter: Tensor) -> nn.Parameter:
        """Makes a parameter's master."""
        self.of[parameter] = parameter_like(parameter, parameter.detach().float())
        self._versions[parameter] = torch_private.version(parameter)
        self._norms |= _norms_of([parameter])
        return self.of[parameter]

    @torch.no_grad()
    def reload(self) -> None:
        """Overwrites the masters with the model's weights, after those were loaded."""
        _copy(list(self.of.values()), list(self.of))

    @torch.no_grad()
    def sync_from_model(self) -> None:
        """Copies in-place changes by the forward pass or a script from the weights to the masters.

        Elements that did not change keep their fp32 precision.
        """
        moved = self._with_another_norm()
        for parameter, master in self.of.items():
            if master.requires_grad != parameter.requires_grad:  # an optimizer may check it
                master.requires_grad_(parameter.requires_grad)
            if parameter in moved or torch_private.version(parameter) != self._versions[parameter]:
                rounded, exact = values_of(parameter), values_of(master)
                exact.copy_(torch.where(exact.to(rounded.dtype) == rounded, exact, rounded))

    def _with_another_norm(self) -> set[Tensor]:
        now = _norms_of(list(self.of))
        if not now:
            return set()
        then = torch.stack([self._norms[parameter] for parameter in now])
        differs = torch.stack(list(now.values())) != then
        return set(compress(now, differs.tolist())) if differs.any().item() else set()

    @torch.no_grad()
    def copy_to_model(self) -> None:
        """Copies the masters and their unscaled gradients back into the fp16 model."""
        targets: list[Tensor] = []
        sources: list[Tensor] = []
        for parameter, master in self.of.items():
            if parameter.grad is not None:
                targets.append(parameter)
                sources.append(master)
                if master.grad is not None:  # an optimizer may have cleared it
                    targets.append(parameter.grad)
                    sources.append(master.grad)
        _copy(targets, sources)
        self._versions = {parameter: torch_private.version(parameter) for parameter in self.of}
        self._norms = _norms_of(list(self.of))


def placeholder_master(parameter: Tensor) -> nn.Parameter:
    """A placeholder for another rank's master, which has its shape but takes no memory."""
    zeros = parameter.new_zeros((), dtype=torch.float32).expand(parameter.shape)
    return parameter_like(parameter, zeros)


def values_of(tensor: Tensor) -> Tensor:
    """The values that this rank stores: its shard of a DTensor, or a sparse tensor's entries."""
    return torch_private.stored_values(shards.local_part(tensor))


def _norms_of(parameters: list[Tensor]) -> dict[Tensor, Tensor]:
    norms = torch_private.norms([values_of(each.detach()) for each in parameters])
    return dict(zip(parameters, norms, strict=True))


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch_private.copy_all(list(map(values_of, targets)), list(map(values_of, sources)))

"""Which of a model's tensors this rank holds: all of them, or in a pipeline those of its stages."""

from collections.abc import Iterator, Mapping
from itertools import chain

import torch
from torch import Tensor, nn

from steplab.train.parallel import shards
from steplab.train.parallel.mesh import Mesh
from steplab.train.parameters import is_placeholder


class RankTensors:
    """Tracks tensors by name, since FSDP replaces parameters and modules may replace buffers."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self.model, self.mesh = model, mesh
        self.as_built = dict(model.named_parameters())
        """The parameters before sharding replaced any."""
        first: dict[Tensor, str] = {}
        self._first_names = {name: first.setdefault(t, name) for name, t in named_tensors(model)}
        self._holders: Mapping[str, tuple[int, ...]] = {}

    def set_holders(self, holders: Mapping[str, tuple[int, ...]]) -> None:
        """Takes, for each tensor, the ranks within the pipeline that hold it."""
        self._holders = {name: tuple(sorted(ranks)) for name, ranks in holders.items()}

    def holders(self, name: str) -> tuple[int, ...]:
        """The pipeline ranks that hold this tensor. Extra state goes with its module's tensors."""
        if not self._holders:
            return (0,)
        if name in self._first_names:
            return self._holders[self._first_names[name]]
        module = name[: name.rfind(".") + 1]
        beside = (known for known in self._first_names if known.startswith(module))
        return next(map(self.holders, beside), (0,))

    def holds(self, name: str) -> bool:
        """Whether this rank has the tensor's values, and not only a placeholder."""
        return self.mesh.stage in self.holders(name)

    def is_first_holder(self, name: str) -> bool:
        """Whether this is the first rank in its pipeline to hold the tensor, and so reports it."""
        return self.mesh.stage == self.holders(name)[0]

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters that this rank holds."""
        return ((name, p) for name, p in self.model.named_parameters() if self.holds(name))

    def parameters(self) -> Iterator[nn.Parameter]:
        """The same, without their names."""
        return (parameter for _, parameter in self.named_parameters())

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """The buffers that this rank holds."""
        return ((name, buffer) for name, buffer in self.model.named_buffers() if self.holds(name))

    def move_unsharded(self, device: torch.device) -> None:
        """Moves what this rank holds to its device. Shards are made there."""
        for _, tensor in chain(self.named_parameters(), self.named_buffers()):
            if not shards.is_sharded(tensor):
                moved = tensor.data.to(device)
                tensor.data = moved.contiguous() if is_placeholder(tensor) else moved

    def copies(self, name: str, weight: Tensor) -> int:
        """The number of ranks that hold the same values of this weight as this rank."""
        in_stage = self.mesh.size // self.mesh.pp // shards.shard_count(weight)
        return in_stage * len(self.holders(name))

    def buffer_places(self) -> list[tuple[nn.Module, str]]:
        """The module and attribute name of each buffer that this rank holds."""
        return [
            (module, name)
            for prefix, module in self.model.named_modules()
            for name, _ in module.named_buffers(recurse=False)
            if self.holds(f"{prefix}.{name}" if prefix else name)
        ]


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Parameters and buffers, under each of their names."""
    return chain(
        model.named_parameters(remove_duplicate=False), model.named_buffers(remove_duplicate=False)
    )

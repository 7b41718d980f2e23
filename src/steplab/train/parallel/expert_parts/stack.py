"""What a module of stacked experts holds, and how to make it run on a part of them."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from steplab.core.errors import Unsupported
from steplab.train.parallel import shards


@dataclass(frozen=True)
class ExpertStack:
    """All names are relative to the module."""

    experts: int
    weights: tuple[str, ...]
    """The parameters whose dimension 0 is divided among the experts, in order."""
    buffers: tuple[str, ...]
    """Likewise the buffers. They stay replicated."""
    sizes: tuple[str, ...]
    """The attributes that hold the number of experts."""
    choices: tuple[str, ...]
    """The attributes that hold the number of experts for each token."""

    @contextmanager
    def only_part(self, module: nn.Module, part: int, parts: int) -> Iterator[None]:
        """Makes the module one with a part of the experts, whose tokens choose one expert each."""
        values: dict[str, Any] = dict.fromkeys(self.choices, 1)
        values |= dict.fromkeys(self.sizes, self.experts // parts)
        for name in (*self.weights, *self.buffers):
            values[name] = _part_of(attribute(module, name), part, parts)
        with shadowed(module, values):
            yield


def _part_of(tensor: Tensor, part: int, parts: int) -> Tensor:
    if not shards.is_sharded(tensor):
        return tensor.chunk(parts)[part]
    if shards.shard_count(tensor) != parts:
        raise Unsupported(
            "the experts were called while FSDP had not gathered their weights; try shard none"
        )
    return shards.local_part(tensor)


def attribute(module: nn.Module, name: str) -> Any:
    return getattr(*_owner(module, name))


def _owner(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    path, _, own_name = name.rpartition(".")
    return module.get_submodule(path), own_name


@contextmanager
def shadowed(module: nn.Module, values: Mapping[str, Any]) -> Iterator[None]:
    """Makes these attributes read as other values. The registered parameters do not change."""
    with ExitStack() as stack:
        for name, value in values.items():
            owner, own_name = _owner(module, name)
            own = vars(owner)
            if own_name in own:
                stack.callback(own.__setitem__, own_name, own[own_name])
            else:
                stack.callback(own.pop, own_name, None)
            own[own_name] = value
        yield

"""Which of a model's tensors a rank holds: all of them, unless a pipeline deals them out."""

from collections.abc import Iterator, Mapping
from itertools import chain

from torch import Tensor, nn

from steplab.train.mesh import Mesh


class RankTensors:
    """Goes by name, because sharding replaces parameters and a module may replace its buffers."""

    def __init__(self, model: nn.Module, mesh: Mesh) -> None:
        self.model, self.mesh = model, mesh
        self.as_built = dict(model.named_parameters())
        """The parameters before sharding replaced any."""
        first: dict[Tensor, str] = {}
        self._first_names = {name: first.setdefault(t, name) for name, t in named_tensors(model)}
        self._holders: Mapping[str, tuple[int, ...]] = {}

    def deal(self, holders: Mapping[str, tuple[int, ...]]) -> None:
        """Takes a pipeline's word on the ranks within it that hold each tensor."""
        self._holders = {name: tuple(sorted(ranks)) for name, ranks in holders.items()}

    def holders(self, name: str) -> tuple[int, ...]:
        """The ranks within a pipeline that hold this tensor, or other state of a module."""
        if not self._holders:
            return (0,)
        if name in self._first_names:
            return self._holders[self._first_names[name]]
        module = name[: name.rfind(".") + 1]
        beside = (known for known in self._first_names if known.startswith(module))
        return next(map(self.holders, beside), (0,))

    def holds(self, name: str) -> bool:
        """Whether this rank has the values, and not a stand-in."""
        return self.mesh.stage in self.holders(name)

    def leads(self, name: str) -> bool:
        """Whether this rank speaks for all the holders in its pipeline."""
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

    def buffer_places(self) -> list[tuple[nn.Module, str]]:
        """Where those buffers are registered."""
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

"""A model's parameters and buffers: by name, lent to the device for a moment, or given up."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from steplab.train.gradient_hooks import has_hooks
from steplab.train.gradient_sums import let_halves_accumulate
from steplab.train.parameters import parameter_like
from steplab.train.pipeline.graph import TensorLayout
from steplab.train.replicas import sparse_parameters


class Weights:
    """Reads them from their modules each time, since a buffer may be replaced."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        self.layouts = {name: TensorLayout.of(tensor) for name, tensor in self.named()}
        self.parameters = {name for name, _ in model.named_parameters()}
        sparse = sparse_parameters(model)
        self._tables = {name for name, tensor in model.named_parameters() if tensor in sparse}
        self.absent: set[str] = set()
        self.lent: set[str] = set()
        self.hooked = {name for name, p in model.named_parameters() if has_hooks(p)}
        """The parameters that have a gradient hook on any rank."""
        self.not_on_last: set[str] = set()
        """Those that have been placed, and not on the last rank. The same on every rank."""
        self.readable = self.layouts.keys() - self.parameters
        """The buffers that every rank has, so that it can tell which way a branch on one goes."""
        self._aliases: dict[str, list[tuple[nn.Module, str]]] = {}
        names = {tensor: name for name, tensor in self.named()}
        every = chain(
            model.named_parameters(remove_duplicate=False),
            model.named_buffers(remove_duplicate=False),
        )
        for alias, tensor in every:
            owner, _, own_name = alias.rpartition(".")
            self._aliases.setdefault(names[tensor], []).append(
                (model.get_submodule(owner), own_name)
            )

    def named(self) -> Iterator[tuple[str, Tensor]]:
        return chain(self.model.named_parameters(), self.model.named_buffers())

    def __getitem__(self, name: str) -> Tensor:
        return getattr(*self._aliases[name][0])

    def size(self, names: Iterable[str]) -> int:
        """The number of weights among these."""
        return sum(self[name].numel() for name in names if name in self.parameters)

    def copy(self, name: str) -> Tensor:
        """A copy on the device, through which gradients flow. Made up, if it was given up."""
        copy = self.likeness(name).copy_(self[name])
        if name in self.absent and name in self.parameters and copy.is_floating_point():
            # Zeros would turn a normalisation into NaN, which a model may check for.
            columns = torch.arange(1, 1 + (copy.shape[-1] if copy.ndim else 1), device=self.device)
            copy += 0.02 * columns.sin().reshape(copy.shape[-1:])
        return copy

    def likeness(self, name: str) -> Tensor:
        """An empty tensor with the strides and the device that the weight has on its own stage."""
        tensor, layout = self[name], self.layouts[name]
        if not layout.dense or tensor.shape != layout.shape:
            return torch.empty_like(tensor, device=self.device)
        return torch.empty_strided(
            layout.shape, layout.stride, dtype=tensor.dtype, device=self.device
        )

    @contextmanager
    def on_loan(self, names: Iterable[str]) -> Iterator[None]:
        """Puts throw-away copies on the device in their place."""
        own = {name: self[name] for name in names}
        for name, tensor in own.items():
            lent = self.copy(name).detach()
            self._assign(name, parameter_like(tensor, lent) if name in self.parameters else lent)
        if self.device.type == "cpu":
            let_halves_accumulate(self[name] for name in own if name in self._tables)
        self.lent = set(own)
        try:
            yield
        finally:
            self.lent = set()
            for name, tensor in own.items():
                self._assign(name, tensor)

    def keep_only(self, held: set[str]) -> None:
        """Moves these to the device. The others stay in the model as shapes without memory."""
        self.absent = self.layouts.keys() - held
        for name in self.absent:
            if self.layouts[name].strided:
                self[name].data = self.layouts[name].stand_in("cpu")
        for name in held:
            self[name].data = self[name].data.to(self.device)

    def _assign(self, name: str, tensor: Tensor) -> None:
        for module, own_name in self._aliases[name]:
            setattr(module, own_name, tensor)

"""A model's parameters and buffers by name, for a rank that will keep only some of them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from steplab.train.gradient_hooks import has_hooks
from steplab.train.parallel import shards
from steplab.train.parallel.gradient_sums import allow_sparse_fp16_accumulation
from steplab.train.parallel.replicas import sparse_parameters
from steplab.train.parameters import is_placeholder, parameter_like, weight_count
from steplab.train.pipeline.graph import TensorLayout


class Weights:
    """Looks each tensor up in its module every time, because a module may replace a buffer."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        self.layouts = {name: TensorLayout.of(tensor) for name, tensor in self.named()}
        self.parameters = {name for name, _ in model.named_parameters()}
        sparse = sparse_parameters(model)
        self._tables = {name for name, tensor in model.named_parameters() if tensor in sparse}
        self.on_other_ranks: set[str] = set()
        self.copied_to_device: set[str] = set()
        self.hooked = {name for name, p in model.named_parameters() if has_hooks(p)}
        """The parameters that have a gradient hook on any rank."""
        self.not_on_last: set[str] = set()
        """The tensors that the last rank does not hold. Empty until the plan is chosen."""
        self.buffers_on_all_ranks = self.layouts.keys() - self.parameters
        """The buffers that every rank holds, so that each can evaluate a guard on them."""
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
        """The number of parameter elements under these names. Buffers do not count."""
        return sum(weight_count(self[name]) for name in names if name in self.parameters)

    def copy(self, name: str) -> Tensor:
        """A differentiable copy on the device. It has dummy values if another rank holds the
        tensor."""
        copy = self.empty_like(name).copy_(self[name])
        lacks_values = name in self.on_other_ranks or is_placeholder(self[name])
        if lacks_values and name in self.parameters and copy.is_floating_point():
            # Zeros would turn a normalisation into NaN, which a model may check for.
            columns = torch.arange(1, 1 + (copy.shape[-1] if copy.ndim else 1), device=self.device)
            copy += 0.02 * columns.sin().reshape(copy.shape[-1:])
        return copy

    def empty_like(self, name: str) -> Tensor:
        """An empty tensor with the strides and the device that the weight has on its own stage."""
        tensor, layout = self[name], self.layouts[name]
        if not layout.dense or tensor.shape != layout.shape:
            return torch.empty_like(tensor, device=self.device)
        return torch.empty_strided(
            layout.shape, layout.stride, dtype=tensor.dtype, device=self.device
        )

    @contextmanager
    def temporary_copies(self, names: Iterable[str]) -> Iterator[None]:
        """Temporarily replaces these tensors in the model with copies on the device."""
        own = {name: self[name] for name in names}
        for name, tensor in own.items():
            copy = self.copy(name).detach()
            self._assign(name, parameter_like(tensor, copy) if name in self.parameters else copy)
        if self.device.type == "cpu":
            allow_sparse_fp16_accumulation(self[name] for name in own if name in self._tables)
        self.copied_to_device = set(own)
        try:
            yield
        finally:
            self.copied_to_device = set()
            for name, tensor in own.items():
                self._assign(name, tensor)

    @contextmanager
    def unsplit(self) -> Iterator[None]:
        """Temporarily replaces sharded weights with placeholders of their whole shape, which are
        then treated like another rank's."""
        own = {name: tensor for name, tensor in self.named() if shards.is_sharded(tensor)}
        for name, tensor in own.items():
            self._assign(name, parameter_like(tensor, self.layouts[name].placeholder("cpu")))
        before, self.on_other_ranks = self.on_other_ranks, self.on_other_ranks | own.keys()
        try:
            yield
        finally:
            self.on_other_ranks = before
            for name, tensor in own.items():
                self._assign(name, tensor)

    def keep_only(self, held: set[str]) -> None:
        """The data of all others becomes zeros that take no memory."""
        self.on_other_ranks = self.layouts.keys() - held
        for name in self.on_other_ranks:
            if self.layouts[name].strided:
                self[name].data = self.layouts[name].placeholder("cpu")

    def _assign(self, name: str, tensor: Tensor) -> None:
        for module, own_name in self._aliases[name]:
            setattr(module, own_name, tensor)

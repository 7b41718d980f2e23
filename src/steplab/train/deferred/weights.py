"""Placeholders for a model's large parameters, and the means to fill them in once it is split."""

import gc
import weakref
from collections import Counter
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from steplab.train.deferred import recorder, replay
from steplab.train.deferred.mapped_files import is_mapped
from steplab.train.deferred.replay import KeptArgument, StorageView
from steplab.train.deferred.torch_private import leaves, storage_of
from steplab.train.parallel import shards
from steplab.train.parameters import is_placeholder, placeholder_like
from steplab.train.rank_tensors import RankTensors
from steplab.train.torch_private import has_own_storage

_WORTH_A_NOTE = 0.1


class DeferredWeights:
    def __init__(self, keeps_4d: bool) -> None:
        """With `keeps_4d`, convolutions keep their values, and with them their strides."""
        self._keeps_4d = keeps_4d
        self._sources: dict[str, StorageView | Tensor] = {}
        self.notes: list[str] = []

    def build(self, build: Callable[[], nn.Module]) -> nn.Module:
        """What `build` returns, with placeholders for its large parameters."""
        writes = recorder.WriteRecorder()
        try:
            with writes.recording():
                model = build()
            self._take_weights(model, writes)
        except BaseException:
            writes.abandon()
            raise
        writes.keep(list(writes.histories))  # buffers, and whatever else is still in use
        self._note_what_is_whole(model)
        return model

    def _take_weights(self, model: nn.Module, writes: recorder.WriteRecorder) -> None:
        tensors = chain(model.parameters(), model.buffers())
        users = Counter(id(storage_of(tensor)) for tensor in tensors if has_own_storage(tensor))
        taken = {
            name: self._take(name, weight, writes)
            for name, weight in model.named_parameters()
            if self._can_defer(weight) and users[id(storage_of(weight))] == 1
        }
        if writes.histories:  # garbage would look like a tensor that is still in use
            gc.collect()
        for name, reference in taken.items():
            # A view of the weight is still in use, and must go on sharing its memory.
            source, storage = self._sources.get(name), reference()
            if storage is not None and isinstance(source, StorageView):
                writes.keep([storage])
                model.get_parameter(name).data = source.on(storage)
                del self._sources[name]

    def _can_defer(self, weight: Tensor) -> bool:
        if not has_own_storage(weight) or (self._keeps_4d and weight.ndim == 4):
            return False
        return weight.is_contiguous() and _is_large(weight)

    def _take(self, name: str, weight: Tensor, writes: recorder.WriteRecorder) -> Callable[[], Any]:
        """Returns a weak reference to the storage that the weight had."""
        storage = storage_of(weight)
        writes.free(storage)
        if storage in writes.histories:
            self._sources[name] = StorageView.of(weight, writes.histories[storage])
        elif is_mapped(weight):
            self._sources[name] = weight.detach()
        if name in self._sources:
            weight.data = placeholder_like(weight)
        return weakref.ref(storage)

    def _note_what_is_whole(self, model: nn.Module) -> None:
        views = (source for source in self._sources.values() if isinstance(source, StorageView))
        writes = replay.writes_behind(*(view.history for view in views))
        kept = (each for write in writes for each in leaves(write.arguments))
        copies = (each.values for each in kept if isinstance(each, KeptArgument))
        weights = [weight for weight in model.parameters() if has_own_storage(weight)]
        whole = [weight for weight in weights if not is_placeholder(weight)]
        held = sum(
            storage_of(tensor).nbytes()
            for tensor in chain(copies, whole)
            if _is_large(tensor) and not (tensor.is_meta or is_mapped(tensor))
        )
        if (share := held / max(1, sum(weight.nbytes for weight in weights))) > _WORTH_A_NOTE:
            self.notes.append(
                f"every rank held {min(share, 1):.0%} of the weights unsharded while it built the "
                "model, because they share memory, have unusual strides, or were made outside "
                "torch's operators, as by numpy, torch.load or another thread"
            )

    @torch.no_grad()
    def fill(self, rank_tensors: RankTensors) -> None:
        """Gives this rank's parameters their values, one at a time. All ranks must call it."""
        unseeded = self._unseeded(rank_tensors)
        for name in list(self._sources):
            weight, values = rank_tensors.model.get_parameter(name), None
            if name in unseeded:
                first = rank_tensors.mesh.rank == 0
                values = self._values(name) if first else _empty_like(self._sources[name])
                dist.broadcast(values, 0, group=rank_tensors.mesh.on_hosts())
            if rank_tensors.holds(name):
                _assign(weight, self._values(name) if values is None else values)
            del self._sources[name]

    def _unseeded(self, rank_tensors: RankTensors) -> set[str]:
        """The weights that differ between ranks. As in DDP, rank 0's values count."""
        own = {
            name: source.history.checksum if isinstance(source, StorageView) else None
            for name, source in self._sources.items()
        }
        everyone = rank_tensors.mesh.exchange(own)
        shared = set(own).intersection(*everyone)
        return {name for name in shared if len({each[name] for each in everyone}) > 1}

    def _values(self, name: str) -> Tensor:
        source = self._sources[name]
        return source if isinstance(source, Tensor) else source.on(replay.recompute(source.history))


def _is_large(tensor: Tensor) -> bool:
    return tensor.numel() > 1 and tensor.nbytes >= recorder.SMALLEST_BYTES


def _empty_like(source: StorageView | Tensor) -> Tensor:
    return torch.empty(source.shape, dtype=source.dtype, device="cpu")


def _assign(weight: Tensor, values: Tensor) -> None:
    part = shards.local_part(weight)
    part.copy_(shards.local_part(shards.shard_like(values.to(weight.dtype), weight)))

"""The operators that wrote a storage, from which its contents are computed again."""

import ctypes
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from steplab.core.errors import Unsupported
from steplab.train.deferred.torch_private import leaves
from steplab.train.torch_private import map_leaves


@dataclass(eq=False)
class StorageHistory:
    nbytes: int
    last_write: "RecordedWrite | None" = None
    checksum: int | None = None
    """Of its contents when they were freed. None while they are in memory."""
    is_weight: bool = False


@dataclass(frozen=True)
class StorageView:
    """A tensor, without its storage."""

    history: StorageHistory
    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor, history: StorageHistory) -> "StorageView":
        offset = int(tensor.storage_offset())
        return cls(history, tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    def on(self, storage: UntypedStorage) -> Tensor:
        tensor = torch.empty(0, dtype=self.dtype, device="cpu")
        return tensor.set_(storage, self.offset, self.shape, self.stride)


@dataclass(eq=False)
class KeptArgument:
    """An argument that has no history, and is therefore kept as it was."""

    values: Tensor


@dataclass(eq=False)
class RecordedWrite:
    operator: Any
    arguments: tuple[Any, dict[str, Any]]
    needs: list["RecordedWrite"]
    """The writes whose results it reads."""
    rng: tuple[torch.Generator, Tensor] | None
    default_dtype: torch.dtype = field(default_factory=torch.get_default_dtype)
    creates: dict[int, StorageHistory] = field(default_factory=dict)
    """By position among its results."""
    number: int = field(default_factory=count().__next__)

    def histories(self) -> list[StorageHistory]:
        views = (each for each in leaves(self.arguments) if isinstance(each, StorageView))
        return [*(view.history for view in views), *self.creates.values()]

    def run(self, storages: dict[StorageHistory, UntypedStorage]) -> None:
        def real(leaf: Any) -> Any:
            if isinstance(leaf, StorageView):
                if leaf.history not in storages:  # the operator does not read its values
                    storages[leaf.history] = UntypedStorage(leaf.history.nbytes, device="cpu")
                return leaf.on(storages[leaf.history])
            return leaf.values if isinstance(leaf, KeptArgument) else leaf

        args, kwargs = map_leaves(real, self.arguments)
        with self._as_recorded():
            results = leaves(self.operator(*args, **kwargs))
        for position, history in self.creates.items():
            storages[history] = results[position].untyped_storage()
            clear_if_uninitialized(self.operator, storages[history])

    @contextmanager
    def _as_recorded(self) -> Iterator[None]:
        generator, state = self.rng or (torch.default_generator, torch.get_rng_state())
        state_before, dtype_before = generator.get_state(), torch.get_default_dtype()
        generator.set_state(state)
        torch.set_default_dtype(self.default_dtype)
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                yield
        finally:
            generator.set_state(state_before)
            torch.set_default_dtype(dtype_before)


def writes_behind(*histories: StorageHistory) -> list[RecordedWrite]:
    """The writes that the contents of these storages depend on, in their order."""
    pending = [history.last_write for history in histories if history.last_write]
    found = set(pending)
    while pending:
        fresh = set(pending.pop().needs) - found
        found |= fresh
        pending += fresh
    return sorted(found, key=lambda write: write.number)


def recompute(wanted: StorageHistory) -> UntypedStorage:
    """A new storage with the contents that were freed."""
    writes = writes_behind(wanted)
    last_use = {history: write for write in writes for history in write.histories()}
    storages: dict[StorageHistory, UntypedStorage] = {}
    for write in writes:
        write.run(storages)
        for history in write.histories():
            if last_use[history] is write and history is not wanted:
                storages.pop(history, None)
    if checksum(storages[wanted]) != wanted.checksum:
        raise Unsupported(
            "a weight came out differently when it was computed a second time, so this model "
            "cannot be built a few weights at a time; something other than a torch operator wrote "
            "to it. Initialize it in Workload.model, without `init` or `defer_weights`"
        )
    return storages[wanted]


def checksum(storage: UntypedStorage) -> int:
    # Not through numpy, after which the storage could no longer be freed.
    return zlib.crc32((ctypes.c_char * storage.nbytes()).from_address(storage.data_ptr()))


def clear_if_uninitialized(operator: Any, storage: Any) -> None:
    """Uninitialized memory would differ from one time to the next."""
    if "empty" in operator.__name__:
        storage.fill_(0)

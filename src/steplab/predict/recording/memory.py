"""Tensors without memory, and the account of what they would hold.

A hollow tensor is an ordinary CPU tensor over address space that is never touched. Casting a model,
tying weights and views therefore work as ever, and code that looks behind torch's back sees zeros.
"""

import ctypes
import mmap
from collections.abc import Iterable
from enum import IntEnum
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steplab.core.errors import Unsupported
from steplab.predict.recording import torch_private

_MAP_NORESERVE = 0x4000
_CUDA_ROUNDING = 512


class KnownValues(IntEnum):
    """What we have of a tensor's values. A result has the least of its inputs."""

    UNKNOWN = 0
    GUESSED = 1
    DRAWN = 2
    """True, but another step would draw others."""
    KNOWN = 3


class TensorMetadata(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    offset: int
    bytes: int
    """Of the whole storage."""

    @classmethod
    def of(cls, tensor: Tensor) -> "TensorMetadata":
        offset, size = int(tensor.storage_offset()), tensor.untyped_storage().nbytes()
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, offset, size)


class StorageRecord:
    """What is known of one storage. It outlives the storage."""

    __slots__ = ("bytes", "freed", "hollow", "host", "maker", "values")

    def __init__(
        self, size: int, values: KnownValues, host: bool, hollow: bool, maker: str
    ) -> None:
        self.bytes, self.values, self.hollow = size, values, hollow
        self.host = host
        """It would stay on the host beside a GPU."""
        self.maker = maker
        """The short name of the operator that made it."""
        self.freed = False


class _Lease:
    """An attribute of a storage, which dies with it."""

    __slots__ = ("block", "memory")

    def __init__(self, memory: "MemoryTracker", block: StorageRecord) -> None:
        self.memory, self.block = memory, block
        memory.live += block.bytes

    def __del__(self) -> None:
        self.memory.live -= self.block.bytes
        self.block.freed = True


class MemoryTracker:
    def __init__(self, target: str) -> None:
        self.live = 0
        """Bytes on the target device."""
        self._rounding = _CUDA_ROUNDING if target == "cuda" else 1
        self._next = 0

    def hollow(self, layout: TensorMetadata) -> Tensor:
        """A new tensor, to be passed to `enter`."""
        tensor = torch.empty(0, dtype=layout.dtype)
        return tensor.set_(self.storage(layout.bytes), layout.offset, layout.shape, layout.strides)

    def storage(self, size: int) -> torch.UntypedStorage:
        """Addresses differ, since libraries tell tied weights by them."""
        start, length, _ = _address_space()
        if size > length:
            raise Unsupported(f"a tensor of {size / 1e9:,.0f} GB is too large to record")
        if self._next + size > length:
            self._next = 0
        storage = torch_private.storage_at(start + self._next, size)
        self._next += -(-size // 64) * 64
        return storage

    def enter(
        self, tensor: Tensor, values: KnownValues, host: bool, maker: str = ""
    ) -> StorageRecord:
        """Starts to count a tensor's storage, unless it is counted."""
        storage: Any = tensor.untyped_storage()
        if (lease := getattr(storage, "lease", None)) is not None and lease.memory is self:
            return lease.block
        start, length, _ = _address_space()
        hollow = storage.nbytes() > 0 and start <= storage.data_ptr() < start + length
        size = 0 if host else -(-storage.nbytes() // self._rounding) * self._rounding
        block = StorageRecord(size, KnownValues.UNKNOWN if hollow else values, host, hollow, maker)
        storage.lease = _Lease(self, block)
        return block

    def block(self, tensor: Tensor) -> StorageRecord:
        """A tensor that no operator has made, such as one from numpy, has true values."""
        if tensor.layout is not torch.strided:
            tensor = torch_private.sparse_parts(tensor)[-1]
        return self.enter(tensor, KnownValues.KNOWN, host=False)

    def blocks(self, tensors: Iterable[Tensor]) -> set[StorageRecord]:
        return {self.block(part) for tensor in tensors for part in dense_parts(tensor)}

    def bytes_of(self, tensors: Iterable[Tensor]) -> int:
        return sum(block.bytes for block in self.blocks(tensors))


def dense_parts(tensor: Tensor) -> list[Tensor]:
    return [tensor] if tensor.layout is torch.strided else torch_private.sparse_parts(tensor)


@cache
def _address_space() -> tuple[int, int, mmap.mmap]:
    """The start and the length of as much as the system gives, up to 4 TB."""
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    for power in range(42, 29, -2):
        try:
            space = mmap.mmap(-1, 2**power, flags)
        except OSError:
            continue
        return ctypes.addressof(ctypes.c_char.from_buffer(space)), 2**power, space
    raise Unsupported("recording needs address space that this system refuses; see `ulimit -v`")

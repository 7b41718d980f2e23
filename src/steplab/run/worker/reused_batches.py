"""Reuses batches over many steps, safely even if the model changes its input in place."""

import copy
import io
import pickle
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from steplab.train import torch_private
from steplab.train.batches import items_of, map_leaves, tensors_in

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class ReusedBatches:
    """Cycles through the same batches without copying, until one is found to have been changed. It
    then remakes them, and returns copies from there on.

    Tensor version counters show most changes, and are read at every use. Checksums show the rest,
    and are compared after a batch's first use and in `verify`.
    """

    def __init__(self, batches: list[Any], remake: Callable[[], list[Any]]) -> None:
        self._batches, self._remake = batches, remake
        self._contents = [_Contents(batch) for batch in batches]
        self._copies = False
        self._turn = 0
        self._verified_at = 0

    def next(self) -> Any:
        lap, index = divmod(self._turn, len(self._batches))
        if not self._copies and lap:
            if self._verified_at < len(self._batches):
                self.verify()
            elif self._contents[index].has_new_version():
                self._start_copying()
        self._turn += 1
        return _copy_of(self._batches[index]) if self._copies else self._batches[index]

    def verify(self) -> None:
        """Waits for the device, so call it between timed steps."""
        used = self._turn > self._verified_at
        if used and not self._copies and any(each.changed() for each in self._contents):
            self._start_copying()
        self._verified_at = self._turn

    def _start_copying(self) -> None:
        self._batches, self._contents, self._copies = [], [], True  # frees them first
        self._batches = self._remake()


def copied_if_mutated(batches: Iterator[Any]) -> Iterator[Any]:
    """Protects a loader that yields the same tensors in every epoch. The first batch is a copy.
    If the model changes that copy, all later batches are copied too."""
    contents = _Contents(first := _copy_of(next(batches)))
    yield first
    copies = contents.changed()
    del contents, first
    yield from map(_copy_of, batches) if copies else batches


class _Contents:
    """What one batch held when it was made."""

    def __init__(self, batch: Any) -> None:
        self._batch = batch
        self._frame, self._tensors = _checksum_and_tensors(batch)
        self._versions, self._sums = self._read_versions(), _sums(self._tensors)

    def has_new_version(self) -> bool:
        return self._read_versions() != self._versions

    def changed(self) -> bool:
        frame, tensors = _checksum_and_tensors(self._batch)
        return self.has_new_version() or (frame, _sums(tensors)) != (self._frame, self._sums)

    def _read_versions(self) -> list[int]:
        return [torch_private.version(t) for t in self._tensors if not t.is_inference()]


def _checksum_and_tensors(batch: Any) -> tuple[int, list[Tensor]]:
    """Returns a checksum of everything but the tensors, and the tensors, even those in objects."""
    tensors: list[Tensor] = []

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not isinstance(value, Tensor):
                return None
            tensors.append(value)
            return id(value)

    with suppress(Exception):  # an object of the user's may not be fit for pickling
        Pickler(file := io.BytesIO()).dump(batch)
        return zlib.crc32(file.getvalue()), tensors
    return 0, tensors_in(batch)


def _sums(tensors: list[Tensor]) -> list[int]:
    dense = (t.detach() for t in tensors if t.layout == torch.strided and not t.is_nested)
    return [_sum_of_bits(t) for t in dense]


def _sum_of_bits(tensor: Tensor) -> int:
    """Sums the bits as wrapping integers, as a float sum may overflow or hide a change."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    integer = _INTEGERS[real.element_size()]
    return int(real.view(integer).sum(dtype=integer))


def _copy_of(batch: Any) -> Any:
    """Copies a batch. A tensor that appears twice in it is still one tensor in the copy."""
    copies: dict[int, Any] = {}

    def copied(leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            with suppress(Exception):  # what cannot be copied is shared
                return copy.deepcopy(leaf, copies)
            return leaf
        if id(leaf) not in copies:
            copies[id(leaf)] = leaf.detach().clone().requires_grad_(leaf.requires_grad)
        return copies[id(leaf)]

    return map_leaves(copied, batch, lambda part: items_of(part) is None, fresh=True)

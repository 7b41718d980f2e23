"""Reads operators' inputs and collectives, and the file's metadata on ranks and devices."""

import re
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec

from steplab.trace.events import (
    ABSENT,
    CollectiveInfo,
    OperatorInputs,
    TracedDevice,
    TracedProcessGroup,
)
from steplab.trace.reading.numbers import integer
from steplab.trace.reading.records import DECODING_ERRORS, EventArgs

_MAX_GROUP_SIZE = 2**20
_MAX_NESTING = 4
_Sizes = tuple[Annotated[int, msgspec.Meta(gt=-(2**63), le=2**63 - 1)], ...]


def packed_inputs(args: EventArgs) -> bytes:
    return b"\0".join((args.dims or args.old_dims, args.types, args.strides, args.values))


class InputSets(Sequence[OperatorInputs]):
    """Decodes an operator's inputs when they are first asked for."""

    def __init__(self, packed: list[bytes]) -> None:
        self._sets: list[Any] = list(packed)

    def __len__(self) -> int:
        return len(self._sets)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self._sets[index], bytes):
            dims, types, strides, values = map(_items, self._sets[index].split(b"\0"))
            self._sets[index] = OperatorInputs(
                _sizes(dims), tuple(map(str, types)), _sizes(strides), tuple(map(str, values))
            )
        return self._sets[index]


def _items(text: bytes) -> list[Any]:
    try:
        value = msgspec.json.decode(text.decode(errors="replace") or "[]")
    except DECODING_ERRORS:
        return []
    return value if isinstance(value, list) else []


def _sizes(items: list[Any]) -> tuple[Any, ...]:
    return tuple(_shape(item, _MAX_NESTING) for item in items)


def _shape(value: Any, depth: int) -> tuple[Any, ...]:
    """A tuple of sizes, or a tuple of such tuples. Anything else is unknown, like a scalar's."""
    if not isinstance(value, list) or not depth:
        return ()
    if all(isinstance(item, list) for item in value):
        return tuple(_shape(item, depth - 1) for item in value)
    try:
        return msgspec.convert(value, _Sizes, strict=False)  # also from 8.0 or "8"
    except msgspec.ValidationError:
        return ()


class CollectiveReader:
    """Builds CollectiveInfo records. A group's records share one tuple of ranks, to save memory."""

    def __init__(self) -> None:
        self._ranks: dict[tuple[str, int, int, int], tuple[int, ...]] = {}

    def record(self, args: EventArgs) -> CollectiveInfo:
        size = integer(args.group_size)
        key = (str(args.ranks), size, integer(args.rank_start), integer(args.rank_stride))
        if key not in self._ranks:
            self._ranks[key] = _group_ranks(*key)
        return CollectiveInfo(
            name=str(args.collective),
            group=str(args.old_group if args.group is None else args.group),
            description=str(args.description),
            group_size=size,
            ranks=self._ranks[key],
            elements_in=integer(args.elements_in),
            dtype=str(args.dtype),
            sequence=integer(args.group_sequence),
            source=integer(args.source),
            destination=integer(args.destination),
        )


def _group_ranks(listed: str, size: int, start: int, stride: int) -> tuple[int, ...]:
    """The profiler cuts a long list short with `...`, but gives start and stride if it has them."""
    ranks = tuple(map(int, re.findall(r"\d{1,9}", listed)))
    if ranks and "..." not in listed:
        return ranks
    if start >= 0 and stride > 0 and 0 < size <= _MAX_GROUP_SIZE:
        return tuple(range(start, start + size * stride, stride))
    return ()


def distributed_info(metadata: dict[str, Any]) -> dict[str, Any]:
    info = metadata.get("distributedInfo")
    return info if isinstance(info, dict) else {}


def groups(info: dict[str, Any]) -> tuple[TracedProcessGroup, ...]:
    return tuple(
        TracedProcessGroup(
            name=str(entry.get("pg_name", entry.get("pg_id", ""))),
            description=str(entry.get("pg_desc", "")),
            size=integer(entry.get("pg_size")),
            ranks=_group_ranks(str(entry.get("ranks")), ABSENT, ABSENT, ABSENT),
        )
        for entry in _objects(info.get("pg_config"))
    )


def devices(metadata: dict[str, Any]) -> tuple[TracedDevice, ...]:
    return tuple(
        TracedDevice(id=integer(entry.get("id"), index), name=str(entry.get("name", "")))
        for index, entry in enumerate(_objects(metadata.get("deviceProperties")))
    )


def _objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []

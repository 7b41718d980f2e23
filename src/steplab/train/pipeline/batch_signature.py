"""Decides which batches can share one recorded graph.

A graph treats the batch's strings, numbers and paths, here called its *scalars*, as constants. But
many loaders add ids and file names that the loss never reads. Recording a graph for each of those
would mean recording one for every micro-batch, so unread scalars are found and ignored.
"""

from collections import UserDict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from enum import Enum
from itertools import count
from pathlib import PurePath
from typing import Any, NoReturn

import numpy as np

from steplab.core.errors import Unsupported
from steplab.train.batches import items_of, map_leaves, map_tensors, tensors_in
from steplab.train.pipeline import calls

_SCALAR_TYPES = (str, bytes, int, float, PurePath, np.number)


@dataclass(frozen=True)
class BatchSignature:
    """Everything about a batch except the values in its tensors."""

    structure: str
    """Its containers, its tensors' shapes and dtypes, and the types of its scalars."""
    scalars: tuple[str, ...]


def signature_of(batch: Any) -> BatchSignature:
    if not calls.is_plain(list(calls.non_tensors_in(batch))):
        kinds = {
            type(leaf).__name__ for leaf in calls.non_tensors_in(batch) if not calls.is_plain(leaf)
        }
        raise Unsupported(
            f"a pipeline cannot look inside the batch's {', '.join(sorted(kinds))}; pass the data "
            "as tensors in a tuple, a dict or a dataclass"
        )
    layouts = [
        (t.shape, t.dtype, t.requires_grad, t.is_sparse or t.stride()) for t in tensors_in(batch)
    ]
    scalars: list[str] = []

    def blank(scalar: Any) -> str:
        scalars.append(repr(scalar))
        return type(scalar).__name__

    bare = map_leaves(blank, batch, _is_scalar)
    # A dataclass's repr may omit fields, so the non-tensor values are also listed separately.
    shown = (
        map_tensors(lambda _: 0, bare),
        calls.describe_non_tensors(bare),
        list(_attributes(batch)),
    )
    return BatchSignature(f"{layouts} {shown}", tuple(scalars))


def _is_scalar(leaf: Any) -> bool:
    """Excludes bools and enums: code may compare them with `is`, which no proxy can detect."""
    return isinstance(leaf, _SCALAR_TYPES) and not isinstance(leaf, bool | Enum)


def _attributes(nest: Any) -> Iterator[Any]:
    """Plain attributes of containers besides their items, such as those set by `__post_init__`."""
    items = items_of(nest)
    for name, value in getattr(nest, "__dict__", {}).items() if items is not None else ():
        listed = name in (items or ()) or (name == "data" and isinstance(nest, UserDict))
        if not listed and calls.is_plain(value):
            yield name, value
    for item in (items or {}).values():
        yield from _attributes(item)


class BatchScalars:
    """Which of the batch's scalars one graph is known to read or ignore, by their indices."""

    def __init__(self, signature: BatchSignature) -> None:
        self._signature = signature
        self._unread: set[int] = set()
        self._read: set[int] = set()

    def untested_changes(self, signature: BatchSignature) -> set[int] | None:
        """The scalars that differ from the recorded batch and are not yet known to be unread.

        Returns None if the graph cannot run a batch with this signature.
        """
        if signature.structure != self._signature.structure:
            return None
        pairs = enumerate(zip(signature.scalars, self._signature.scalars, strict=True))
        differing = {index for index, (one, other) in pairs if one != other}
        return None if differing & self._read else differing - self._unread

    def prove_unread(
        self, batch: Any, untested: set[int], same_graph: Callable[[Any], bool]
    ) -> bool:
        """Records a pass with proxies for these scalars. True if it reads none and is unchanged."""
        touched: set[int] = set()
        try:
            same = same_graph(_with_proxies(batch, untested | self._unread, touched))
        except Exception:  # raised by a proxy, or by compiled code that needs a real string
            same = False
        if same and not touched:
            self._unread |= untested
            return True
        self._read |= touched or untested
        return False


def _with_proxies(batch: Any, indices: Collection[int], touched: set[int]) -> Any:
    """The batch with proxies at these indices. Each adds its index to `touched` when used."""
    numbers = count()

    def hide(scalar: Any) -> Any:
        index = next(numbers)
        return (
            _ScalarProxy(type(scalar), lambda: touched.add(index)) if index in indices else scalar
        )

    return map_leaves(hide, batch, _is_scalar)


class _ScalarProxy:
    """Has a scalar's type for `isinstance`. Any other use is reported, and raises."""

    def __init__(self, kind: type, on_use: Callable[[], None]) -> None:
        object.__setattr__(self, "own", (kind, on_use))

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "own")[0] if name == "__class__" else _touch(self)


def _touch(proxy: _ScalarProxy, *args: Any, **kwargs: Any) -> NoReturn:
    object.__getattribute__(proxy, "own")[1]()
    raise LookupError("the forward pass reads this value of the batch")


# Python looks special methods up on the class, bypassing __getattribute__.
for _name in {
    name for kind in _SCALAR_TYPES for name, value in vars(kind).items() if callable(value)
}:
    if _name not in ("__new__", "__init__", "__getattribute__"):
        setattr(_ScalarProxy, _name, _touch)

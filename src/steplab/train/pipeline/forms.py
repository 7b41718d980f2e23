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

_LABELS = (str, bytes, int, float, PurePath, np.number)


@dataclass(frozen=True)
class BatchSignature:
    """Everything about a batch except the values in its tensors."""

    frame: str
    """Its containers, its tensors' shapes and dtypes, and the types of its scalars."""
    labels: tuple[str, ...]


def form_of(batch: Any) -> BatchSignature:
    if not calls.is_plain(list(calls.others_in(batch))):
        kinds = {type(leaf).__name__ for leaf in calls.others_in(batch) if not calls.is_plain(leaf)}
        raise Unsupported(
            f"a pipeline cannot look inside the batch's {', '.join(sorted(kinds))}; pass the data "
            "as tensors in a tuple, a dict or a dataclass"
        )
    layouts = [
        (t.shape, t.dtype, t.requires_grad, t.is_sparse or t.stride()) for t in tensors_in(batch)
    ]
    labels: list[str] = []

    def blank(label: Any) -> str:
        labels.append(repr(label))
        return type(label).__name__

    bare = map_leaves(blank, batch, _is_label)
    # A dataclass's repr may omit fields, so the non-tensor values are also listed separately.
    shown = map_tensors(lambda _: 0, bare), calls.besides_tensors(bare), list(_attributes(batch))
    return BatchSignature(f"{layouts} {shown}", tuple(labels))


def _is_label(leaf: Any) -> bool:
    """Excludes bools and enums: code may compare them with `is`, which no proxy can detect."""
    return isinstance(leaf, _LABELS) and not isinstance(leaf, bool | Enum)


def _attributes(nest: Any) -> Iterator[Any]:
    """Plain attributes of containers besides their items, such as those set by `__post_init__`."""
    items = items_of(nest)
    for name, value in getattr(nest, "__dict__", {}).items() if items is not None else ():
        listed = name in (items or ()) or (name == "data" and isinstance(nest, UserDict))
        if not listed and calls.is_plain(value):
            yield name, value
    for item in (items or {}).values():
        yield from _attributes(item)


class BatchLabels:
    """Which of the batch's scalars one graph is known to read or ignore, by their indices."""

    def __init__(self, form: BatchSignature) -> None:
        self._form = form
        self._unread: set[int] = set()
        self._read: set[int] = set()

    def doubts(self, form: BatchSignature) -> set[int] | None:
        """The scalars that differ from the recorded batch and are not yet known to be unread.

        Returns None if the graph cannot run a batch with this signature.
        """
        if form.frame != self._form.frame:
            return None
        pairs = enumerate(zip(form.labels, self._form.labels, strict=True))
        differing = {place for place, (one, other) in pairs if one != other}
        return None if differing & self._read else differing - self._unread

    def settle(self, batch: Any, doubts: set[int], same_graph: Callable[[Any], bool]) -> bool:
        """Records a pass with proxies for these scalars. True if it reads none and is unchanged."""
        touched: set[int] = set()
        try:
            same = same_graph(_hidden(batch, doubts | self._unread, touched))
        except Exception:  # raised by a proxy, or by compiled code that needs a real string
            same = False
        if same and not touched:
            self._unread |= doubts
            return True
        self._read |= touched or doubts
        return False


def _hidden(batch: Any, places: Collection[int], touched: set[int]) -> Any:
    """The batch with proxies at these indices. Each adds its index to `touched` when used."""
    numbers = count()

    def hide(label: Any) -> Any:
        place = next(numbers)
        return _StandIn(type(label), lambda: touched.add(place)) if place in places else label

    return map_leaves(hide, batch, _is_label)


class _StandIn:
    """Has a scalar's type for `isinstance`. Any other use is reported, and raises."""

    def __init__(self, kind: type, tell: Callable[[], None]) -> None:
        object.__setattr__(self, "own", (kind, tell))

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "own")[0] if name == "__class__" else _touch(self)


def _touch(stand_in: _StandIn, *args: Any, **kwargs: Any) -> NoReturn:
    object.__getattribute__(stand_in, "own")[1]()
    raise LookupError("the forward pass reads this value of the batch")


# Python looks special methods up on the class, bypassing __getattribute__.
for _name in {name for kind in _LABELS for name, value in vars(kind).items() if callable(value)}:
    if _name not in ("__new__", "__init__", "__getattribute__"):
        setattr(_StandIn, _name, _touch)

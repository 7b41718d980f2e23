"""Which batches can share a graph.

A graph takes the batch's strings and numbers, its *labels*, for fixed. But many loaders add ids and
paths that the loss never looks at, and a graph for each would be a graph for every micro-batch.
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
    """All of a batch but its tensors' values."""

    frame: str
    """All but the labels' values, too."""
    labels: tuple[str, ...]


def form_of(batch: Any) -> BatchSignature:
    if not calls.is_plain(list(calls.others_in(batch))):
        kinds = {type(leaf).__name__ for leaf in calls.others_in(batch) if not calls.is_plain(leaf)}
        raise Unsupported(
            f"a pipeline cannot look inside the batch's {', '.join(sorted(kinds))}; "
            "pass its tensors in a tuple, a dict or a dataclass"
        )
    layouts = [
        (t.shape, t.dtype, t.requires_grad, t.is_sparse or t.stride()) for t in tensors_in(batch)
    ]
    labels: list[str] = []

    def blank(label: Any) -> str:
        labels.append(repr(label))
        return type(label).__name__

    bare = map_leaves(blank, batch, _is_label)
    # A dataclass need not print all its fields.
    shown = map_tensors(lambda _: 0, bare), calls.besides_tensors(bare), list(_attributes(batch))
    return BatchSignature(f"{layouts} {shown}", tuple(labels))


def _is_label(leaf: Any) -> bool:
    """Not what code may compare by `is`, which nothing can notice."""
    return isinstance(leaf, _LABELS) and not isinstance(leaf, bool | Enum)


def _attributes(nest: Any) -> Iterator[Any]:
    """Plain values that containers hold besides their items, as `__post_init__` may set."""
    items = items_of(nest)
    for name, value in getattr(nest, "__dict__", {}).items() if items is not None else ():
        listed = name in (items or ()) or (name == "data" and isinstance(nest, UserDict))
        if not listed and calls.is_plain(value):
            yield name, value
    for item in (items or {}).values():
        yield from _attributes(item)


class BatchLabels:
    """What one graph is known to make of the labels, by their places in the batch."""

    def __init__(self, form: BatchSignature) -> None:
        self._form = form
        self._unread: set[int] = set()
        self._read: set[int] = set()

    def doubts(self, form: BatchSignature) -> set[int] | None:
        """The labels that differ and may matter. None if the graph cannot serve this form."""
        if form.frame != self._form.frame:
            return None
        pairs = enumerate(zip(form.labels, self._form.labels, strict=True))
        differing = {place for place, (one, other) in pairs if one != other}
        return None if differing & self._read else differing - self._unread

    def settle(self, batch: Any, doubts: set[int], same_graph: Callable[[Any], bool]) -> bool:
        """Whether a pass never touches these labels, and is what it was without them."""
        touched: set[int] = set()
        try:
            same = same_graph(_hidden(batch, doubts | self._unread, touched))
        except Exception:  # from a stand-in, or from compiled code that wanted a real string
            same = False
        if same and not touched:
            self._unread |= doubts
            return True
        self._read |= touched or doubts
        return False


def _hidden(batch: Any, places: Collection[int], touched: set[int]) -> Any:
    numbers = count()

    def hide(label: Any) -> Any:
        place = next(numbers)
        return _StandIn(type(label), lambda: touched.add(place)) if place in places else label

    return map_leaves(hide, batch, _is_label)


class _StandIn:
    """Passes for a label in `isinstance`, and tells of any other use."""

    def __init__(self, kind: type, tell: Callable[[], None]) -> None:
        object.__setattr__(self, "own", (kind, tell))

    def __getattribute__(self, name: str) -> Any:
        return object.__getattribute__(self, "own")[0] if name == "__class__" else _touch(self)


def _touch(stand_in: _StandIn, *args: Any, **kwargs: Any) -> NoReturn:
    object.__getattribute__(stand_in, "own")[1]()
    raise LookupError("the pass reads this label")


# Python looks operators up on the class, past __getattribute__.
for _name in {name for kind in _LABELS for name, value in vars(kind).items() if callable(value)}:
    if _name not in ("__new__", "__init__", "__getattribute__"):
        setattr(_StandIn, _name, _touch)

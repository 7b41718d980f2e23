"""Every use that counting makes of a private torch API."""

from functools import cache
from typing import Any

import torch


@cache
def name_of(operator: Any) -> str:
    """A name such as `aten::mm`. Higher-order operators (flex attention) have no namespace."""
    schema = getattr(operator, "_schema", None)
    return schema.name if schema else operator.name()


def by_name(operator: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The call's arguments by their names in the operator's schema."""
    names = (argument.name for argument in operator._schema.arguments)
    return dict(zip(names, args, strict=False)) | kwargs


def last_node_number() -> int:
    """The sequence number of the current operator's autograd node, made just before dispatch."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node_number() -> int | None:
    """The sequence number of the autograd node that this thread is running, if any."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def flex_mask(block_mask: tuple[Any, ...]) -> Any:
    """The `mask_mod` of a BlockMask, as the operator gets it."""
    return block_mask[-1]

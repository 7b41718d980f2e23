"""Walks the arguments and results of operators.

They nest only in lists, tuples and the dict of keywords, and are walked for every operator of a
step. These few loops cover that, and `torch.utils._pytree` is private.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from steplab.predict.recording import torch_private


def leaves(tree: Any, kind: Any = Tensor) -> list[Any]:
    if isinstance(tree, kind):
        return [tree]
    found = []
    if isinstance(tree, (list, tuple)):
        for item in tree:
            if isinstance(item, kind):
                found.append(item)
            elif isinstance(item, (list, tuple)):
                found += leaves(item, kind)
    return found


def mapped(function: Callable[[Any], Any], tree: Any, kind: Any = Tensor) -> Any:
    if isinstance(tree, kind):
        return function(tree)
    if type(tree) in (list, tuple):
        return type(tree)(mapped(function, item, kind) for item in tree)
    if type(tree) is dict:
        return {key: mapped(function, item, kind) for key, item in tree.items()}
    return tree


def signature(value: Any) -> Any:
    """A hashable key, which is equal for arguments that differ only in their tensors' values."""
    kind = type(value)
    if kind is int or value is None:
        return value
    if isinstance(value, Tensor):
        if value.layout is torch.strided:
            return value.shape, value.stride(), value.dtype
        return value.shape, signature(torch_private.sparse_parts(value))
    if kind is list or kind is tuple:
        return tuple(map(signature, value))
    if kind is dict:
        return tuple(value), tuple(map(signature, value.values()))
    if kind is torch.ScriptObject or kind is torch.Generator or kind is torch.UntypedStorage:
        return kind
    return kind, value

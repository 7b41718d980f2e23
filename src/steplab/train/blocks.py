"""Finds a model's blocks: the submodules that `recompute` checkpoints and FSDP shards."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch import nn

_LISTS = (nn.ModuleList, nn.ModuleDict)
_CONTAINERS = (nn.Sequential, *_LISTS)


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The model's repeated blocks and its chains of layers. If it has neither, its children."""
    found = list(_search(model))
    if not found:
        children = list(_callable_children(model))
        found = [child for child in children if _composite(child)]
        found = found or [child for child in children if _size(child)]
    return list(dict.fromkeys(found))


def forward_of(module: nn.Module) -> Callable[..., Any]:
    """The module's present `forward`, for a wrapper that is about to replace it."""
    return vars(module).get("forward") or partial(_class_forward, module)


def _class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Looks `forward` up at each call, since mixed precision changes the classes of layers."""
    return type(module).forward(module, *args, **kwargs)


def find_chains(model: nn.Module) -> set[nn.Module]:
    """The chains: `Sequential`s of single layers, which are checkpointed in segments.

    A `Sequential` inside a container of modules is a block instead.
    """
    lists = (module for module in model.modules() if isinstance(module, _CONTAINERS))
    listed = {child for module in lists for child in module.children()}
    return {module for module in model.modules() if _is_chain(module)} - listed


def _is_chain(module: nn.Module) -> bool:
    plain = isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward
    return plain and sum(not _composite(child) for child in module.children()) > 1


def cut_chain(chain: nn.Module) -> list[list[nn.Module]]:
    """Divides n layers into about √n segments of √n layers, which needs the least memory.

    A segment of one layer would save nothing, and none may begin with a layer that overwrites its
    input.
    """
    assert isinstance(chain, nn.Sequential)
    layers = list(chain)
    length = max(2, math.ceil(math.sqrt(len(layers))))
    runs: list[list[nn.Module]] = []
    for layer in layers:
        if not runs or (len(runs[-1]) >= length and not starts_in_place(layer)):
            runs.append([])
        runs[-1].append(layer)
    return runs


def starts_in_place(module: nn.Module) -> bool:
    """Whether the module is known to overwrite its input, as `ReLU(inplace=True)` does."""
    if isinstance(module, nn.Sequential) and len(module):
        return starts_in_place(module[0])
    return not _composite(module) and getattr(module, "inplace", False) is True


def _search(module: nn.Module) -> Iterator[nn.Module]:
    children = [child for child in module.children() if _composite(child)]
    if _is_chain(module) and not any(map(_holds_blocks, children)):
        yield module
        return
    # A child with an identical sibling is a layer, and so a block. A child without one, such as a
    # ResNet stage, is searched for blocks of its own.
    kinds = Counter((type(child), _size(child)) for child in children)
    for child in children:
        repeated = kinds[type(child), _size(child)] > 1
        listed = isinstance(module, _CONTAINERS) and not isinstance(child, _LISTS)
        if listed and (repeated or not _holds_blocks(child)):
            yield child
        else:
            yield from _search(child)


def _holds_blocks(module: nn.Module) -> bool:
    """Whether a container in this module has two composite children of the same class."""
    for inner in module.modules():
        if isinstance(inner, _CONTAINERS):
            blocks = [child for child in inner.children() if _composite(child)]
            if inner is not module:
                blocks = [block for block in blocks if not isinstance(block, nn.Sequential)]
            if len({type(block) for block in blocks}) < len(blocks):
                return True
    return False


def _callable_children(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, _LISTS):
            yield from _callable_children(child)
        elif not isinstance(child, (nn.ParameterList, nn.ParameterDict)):
            yield child


def _composite(module: nn.Module) -> bool:
    """Whether the module has submodules, not counting parametrizations."""
    return any(name != "parametrizations" for name, _ in module.named_children())


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())

"""Chooses the linear layers that compute in float8. It reads the unsplit model, and runs nothing.

The output head and the routers stay in bf16, as in published float8 runs: an error in their outputs
changes the loss or the choice of experts directly.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from steplab.core.errors import Unsupported
from steplab.train import torch_private
from steplab.train.float8 import ALIGNMENT

_HEAD = re.compile(r"(^|[._])(heads?|classifier)($|[._])")
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)


@dataclass(frozen=True)
class Float8Layers:
    names: list[str]
    left_out: dict[str, list[str]]
    """The other linear layers, by the reason."""
    share: float
    """The share of the model's parameters that the chosen layers hold."""

    def summary(self) -> str:
        total = len(self.names) + sum(map(len, self.left_out.values()))
        text = (
            f"{len(self.names)} of {total} linear layers, with {self.share:.0%} of the "
            "parameters, compute in float8"
        )
        return f"{text}; these stay in bf16: {_listed(self.left_out)}" if self.left_out else text


def choose_float8_layers(model: nn.Module) -> Float8Layers:
    """Raises Unsupported if there is none."""
    layers = {name: m for name, m in model.named_modules() if _is_linear(m)}
    heads, routers = set(_heads(model, layers)), set(_routers(model, layers))
    names, left_out = list[str](), dict[str, list[str]]()
    for name, layer in layers.items():
        why = "a router" if name in routers else "the output head" if name in heads else None
        if why := why or _obstacle(layer):
            left_out.setdefault(why, []).append(name)
        else:
            names.append(name)
    if not names:
        found = f"it leaves out {_listed(left_out)}" if layers else "the model has no linear layer"
        raise Unsupported(f"no layer can compute in float8: {found}; try precision mixed-bf16")
    chosen = {weight for name in names for weight in layers[name].parameters()}
    share = sum(w.numel() for w in chosen) / sum(w.numel() for w in model.parameters())
    return Float8Layers(names, left_out, share)


def is_conv1d(module: nn.Module) -> bool:
    """Whether it is transformers' linear layer with a transposed weight, which GPT-2 uses."""
    forward = type(module).forward
    name = getattr(forward, "__qualname__", None)
    return name == "Conv1D.forward" and forward.__module__.startswith("transformers.")


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def _sizes(layer: nn.Module) -> tuple[int, int]:
    """The numbers of outputs and inputs."""
    if isinstance(layer, nn.Linear):
        return layer.out_features, layer.in_features
    inputs, outputs = layer.get_parameter("weight").shape
    return outputs, inputs


def _obstacle(layer: nn.Module) -> str | None:
    if any(size % ALIGNMENT for size in _sizes(layer)):
        return f"a size that is not a multiple of {ALIGNMENT}"
    if isinstance(layer, NonDynamicallyQuantizableLinear):
        return "nn.MultiheadAttention multiplies by its weight itself"
    stock = type(layer).forward is nn.Linear.forward or is_conv1d(layer)
    if not stock or "forward" in vars(layer):
        return "a forward of its own"
    if any(torch_private.is_wrapper(w) or w.is_complex() for w in layer.parameters()):
        return "a quantized, sharded or complex weight"
    return None


def _heads(model: nn.Module, layers: dict[str, nn.Module]) -> Iterator[str]:
    """Layers outside the repeated blocks that are named as a head or have an output for each row
    of an embedding. Without such a layer, the head is the model's last layer."""
    repeated = set(_in_repeated_blocks(model))
    rows = {m.num_embeddings for m in model.modules() if isinstance(m, nn.Embedding)}
    outside = [name for name, layer in layers.items() if layer not in repeated]
    largest = max(rows, default=None)
    found = [n for n in outside if _HEAD.search(n) or _sizes(layers[n])[0] == largest]
    yield from found or [name for name in list(layers)[-1:] if name in outside]


def _in_repeated_blocks(model: nn.Module) -> Iterator[nn.Module]:
    for container in (m for m in model.modules() if isinstance(m, _CONTAINERS)):
        blocks = [child for child in container.children() if list(child.children())]
        if len(blocks) > 1 or not isinstance(container, nn.Sequential):
            yield from (module for block in blocks for module in block.modules())


def _routers(model: nn.Module, layers: dict[str, nn.Module]) -> Iterator[str]:
    """Layers that are named as one, or have an output for each of the experts beside them."""
    for name, layer in layers.items():
        path = name.split(".")
        owners = [model.get_submodule(".".join(path[:-up])) for up in (1, 2)]
        counts = {count for owner in owners for count in _expert_counts(owner)}
        outputs, inputs = _sizes(layer)
        if "router" in name.lower() or (outputs in counts and outputs != inputs):
            yield name


def _expert_counts(owner: nn.Module) -> Iterator[int]:
    """The lengths of its lists of modules, and of its own and its children's stacked weights."""
    for module in (owner, *owner.children()):
        if module is not owner and isinstance(module, nn.ModuleList | nn.ModuleDict):
            yield len(module)
        elif not isinstance(module, nn.Conv1d):
            yield from (len(w) for w in module.parameters(recurse=False) if w.ndim == 3)


def _listed(left_out: dict[str, list[str]]) -> str:
    return ", ".join(
        f"{names[0] or 'the model'}{f' and {len(names) - 1} more' * (len(names) > 1)} ({why})"
        for why, names in left_out.items()
    )

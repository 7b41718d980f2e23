"""`optimizer=muon`: torch's Muon for a model's hidden matrices, and AdamW for the rest."""

import re
from collections.abc import Iterator

from torch import Tensor, nn, optim

_NOT_HIDDEN = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
_TABLE = re.compile(r"emb|pos|bias|token", re.IGNORECASE)
"""Matches the attribute name of a lookup table that is a bare parameter."""
_ROUTERS = ("gate", "router")


def muon_with_adamw(model: nn.Module, lr: float) -> list[optim.Optimizer]:
    """Muon's updates are scaled to the size of AdamW's, so that one rate and decay suit both."""
    hidden = hidden_matrices(model)
    optimizers: list[optim.Optimizer] = []
    if matrices := [p for p in model.parameters() if p in hidden]:
        optimizers += [optim.Muon(matrices, lr, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")]
    if others := [p for p in model.parameters() if p not in hidden]:
        optimizers += [optim.AdamW(others, lr)]
    return optimizers


def hidden_matrices(model: nn.Module) -> set[Tensor]:
    """All 2-D weights but those of embeddings, norms, routers and the output head. torch's Muon
    takes no other shape, so convolutions and stacked experts are not among them."""
    left_out = [*_heads(model), *_routers(model)]
    left_out += [module for module in model.modules() if isinstance(module, _NOT_HIDDEN)]
    matrices: set[Tensor] = {
        p
        for name, p in model.named_parameters()
        if _is_matrix(p) and not _TABLE.search(name.rpartition(".")[2])
    }
    return matrices.difference(*(module.parameters() for module in left_out))


def _is_matrix(parameter: Tensor) -> bool:
    return parameter.ndim == 2 and min(parameter.shape) > 1 and parameter.is_floating_point()


def _heads(model: nn.Module) -> list[nn.Module]:
    """The head that a transformers model names. Else the last layer with a matrix, of those outside
    the repeated blocks if there are any."""
    named = (
        module.get_output_embeddings()  # type: ignore[operator]
        for module in model.modules()
        if hasattr(type(module), "get_output_embeddings")
    )
    if heads := [head for head in named if isinstance(head, nn.Module)]:
        return heads
    stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
    repeated = {module for stack in stacks for module in stack.modules()}
    layers = [
        module
        for module in model.modules()
        if module is not model and any(p.ndim >= 2 for p in module.parameters(recurse=False))
    ]
    return ([layer for layer in layers if layer not in repeated] or layers)[-1:]


def _routers(model: nn.Module) -> Iterator[nn.Module]:
    """A `gate` that has no experts beside it is the hidden matrix of a gated MLP."""
    for module in model.modules():
        children = dict(module.named_children())
        if any("expert" in name for name in children):
            yield from (children[name] for name in _ROUTERS if name in children)
        if type(module).__name__.endswith("Router"):
            yield module

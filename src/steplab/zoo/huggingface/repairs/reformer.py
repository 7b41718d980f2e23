"""Makes transformers' Reformer repeatable, and its gradient that of its loss.

Its reversible backward runs each layer again, from a seed that the forward noted, to get the same
dropout. As shipped this fails in three ways: the seeds come from the operating system; hashing
draws numbers in the forward only, which shifts the dropout after it; and a second forward
overwrites the seeds that the first one's backward needs.
"""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.reformer import modeling_reformer as stock


class ReformerLayer(stock.ReformerLayer):
    """Takes its seeds from torch's generator."""

    def _init_attention_seed(self) -> None:
        self.attention_seed = _reseed()

    def _init_feed_forward_seed(self) -> None:
        self.feed_forward_seed = _reseed()


class LSHSelfAttention(stock.LSHSelfAttention):
    """Hashes without moving the generator, and in fp32, since each dtype draws other rotations."""

    @torch.compiler.disable
    def _hash_vectors(self, vectors: Tensor, *args: Any, **options: Any) -> Tensor:
        device = vectors.device
        with (
            torch.random.fork_rng([device] if device.type == "cuda" else []),
            torch.autocast(device.type, enabled=False),
        ):
            return super()._hash_vectors(vectors.float(), *args, **options)


def repair(model: nn.Module) -> None:
    """Changes the model's layers in place. Parameters and their names stay."""
    repaired = {stock.ReformerLayer: ReformerLayer, stock.LSHSelfAttention: LSHSelfAttention}
    for module in model.modules():
        if type(module) in repaired:
            module.__class__ = repaired[type(module)]
        elif isinstance(module, stock.ReformerEncoder):
            module.register_forward_hook(_keep_seeds)


@torch.compiler.disable
def _reseed() -> int:
    seed = int(torch.randint(2**62, (), device="cpu"))
    torch.manual_seed(seed)
    return seed


@torch.compiler.disable
def _keep_seeds(encoder: Any, _inputs: Any, output: Any) -> None:
    """Gives the layers this forward's seeds back just before its backward reaches them."""
    seeds = [(layer.attention_seed, layer.feed_forward_seed) for layer in encoder.layers]

    def restore(_gradient: Tensor) -> None:
        for layer, pair in zip(encoder.layers, seeds, strict=True):
            layer.attention_seed, layer.feed_forward_seed = pair

    if output.hidden_states.requires_grad:
        output.hidden_states.register_hook(restore)

"""Makes a compiled BigBird attend to the same random blocks as an eager one.

Each layer seeds numpy with its index, then picks blocks with `np.random.permutation`. torch.compile
turns the first into `torch.manual_seed` and leaves the second to numpy, so the blocks are unseeded.
Here both happen outside the compiled code. docs/upstream-bugs.md has the smallest case.
"""

from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.models.big_bird import modeling_big_bird as stock


class BigBirdBlockSparseAttention(stock.BigBirdBlockSparseAttention):
    """Picks the same blocks as the stock class does in eager mode."""

    heads_done = 0

    def bigbird_block_sparse_attention(self, *args: Any, **options: Any) -> Any:
        return super().bigbird_block_sparse_attention(*args, **options | {"seed": None})

    @torch.compiler.disable
    def _bigbird_block_rand_mask_with_head(self, *args: Any, **options: Any) -> Any:
        np.random.seed(self.seed)
        return super()._bigbird_block_rand_mask_with_head(*args, **options)

    @torch.compiler.disable
    def _bigbird_block_rand_mask(self, *args: Any, **options: Any) -> Any:
        """Called once for each head, at the paper's sequence lengths."""
        if self.heads_done == 0:
            np.random.seed(self.seed)
        self.heads_done = (self.heads_done + 1) % self.num_attention_heads
        return super()._bigbird_block_rand_mask(*args, **options)


def repair(model: nn.Module) -> None:
    """Changes the model's attention in place."""
    for module in model.modules():
        if type(module) is stock.BigBirdBlockSparseAttention:
            module.__class__ = BigBirdBlockSparseAttention

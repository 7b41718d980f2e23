"""XLNet's own objective (Yang et al., 2019): tokens predicted in a random order, in two streams."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from steplab.core.workload import Workload
from steplab.zoo.arguments import Count, OptionalCount
from steplab.zoo.huggingface import built_in
from steplab.zoo.losses import IGNORE

_ONE_IN = 6  # Only the last sixth of the order is predicted, as in the paper.


def xlnet(
    settings: dict[str, Any], default_batch: int, *, seq_len: Count, layers: OptionalCount = None
) -> Workload:
    """The query stream runs at every position, as it does with transformers' collator."""
    plain = built_in("xlnet", "causal-lm", settings, default_batch, seq_len=seq_len, layers=layers)
    given = seq_len - max(1, seq_len // _ONE_IN)

    def batch(n: int) -> dict[str, Tensor]:
        tokens = plain.batch(n)["input_ids"]
        turn = torch.rand(n, seq_len).argsort(dim=1)
        predicted = turn >= given
        # Position i cannot see a predicted position j, unless j's turn came before its own.
        hidden = predicted[:, None, :] & (turn[:, None, :] >= turn[:, :, None])
        return {
            "input_ids": tokens,
            "perm_mask": hidden.float(),
            "target_mapping": torch.eye(seq_len).repeat(n, 1, 1),
            "labels": tokens.masked_fill(~predicted, IGNORE),
        }

    return dataclasses.replace(plain, batch=batch)

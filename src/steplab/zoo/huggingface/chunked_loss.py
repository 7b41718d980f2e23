"""A language model's loss, with the logits of only a few tokens in memory at a time.

The model runs as usual, except that its head is skipped. The head and the cross-entropy then run on
one chunk of tokens after another, each under a checkpoint, so the backward pass recomputes them.
"""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from steplab.train.parallel.layout import per_token
from steplab.train.torch_private import submodule_table
from steplab.zoo.huggingface.head import HeadDescription
from steplab.zoo.losses import IGNORE, widened

_FEWEST_CHUNKS = 8
_MOST_TOKENS = 4096


class ChunkedLoss:
    def __init__(self, head: HeadDescription) -> None:
        self._head = head

    def __call__(
        self, model: nn.Module, arguments: dict[str, Any], labels: Tensor
    ) -> tuple[Any, Tensor]:
        """The model's output, whose logits are meaningless, and the summed cross-entropy."""
        *owners, name = self._head.path.split(".")
        owner = model
        for each in owners:
            owner = getattr(owner, each)
        modules = submodule_table(owner)
        head = modules[name]
        modules[name] = skipped = _SkippedHead(head, self._head.words)
        try:
            output = model(**arguments)
        finally:
            modules[name] = head
        weights = [getattr(head, name) for name in self._head.weights]
        return output, _token_losses(skipped.hidden, labels, head, self, *weights).sum()

    def of_chunk(self, head: nn.Module, hidden: Tensor, labels: Tensor, *weights: Tensor) -> Tensor:
        given = dict(zip(self._head.weights, weights, strict=True))
        # The module holds other tensors while a pipeline records it, and may in the backward pass.
        if all(getattr(head, name) is weight for name, weight in given.items()):
            logits = head(hidden)
        else:
            logits = torch.func.functional_call(head, given, (hidden,))
        for call in self._head.calls:
            logits = call.function(logits, *call.args, **call.kwargs)
        return F.cross_entropy(
            widened(logits).flatten(0, 1), labels, ignore_index=IGNORE, reduction="none"
        )


class _SkippedHead:
    """Takes the head's place, and keeps its input."""

    hidden: Tensor

    def __init__(self, head: Any, words: int) -> None:
        self.weight, self.bias, self._words = head.weight, head.bias, words

    def __call__(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return torch.zeros(1, 1, self._words, dtype=hidden.dtype, device=hidden.device)


@per_token
def _token_losses(
    hidden: Tensor, labels: Tensor, head: nn.Module, loss: ChunkedLoss, *weights: Tensor
) -> Tensor:
    """A pipeline records this as one call, which keeps the checkpoints. It places the weights that
    it sees among the arguments."""
    size = min(_MOST_TOKENS, -(-labels.numel() // _FEWEST_CHUNKS))
    rows = hidden.reshape(1, -1, hidden.shape[-1]).split(size, dim=1)
    of_chunk = partial(loss.of_chunk, head)
    losses = [
        checkpoint(of_chunk, *chunk, *weights, use_reentrant=False, preserve_rng_state=False)
        for chunk in zip(rows, labels.flatten().split(size), strict=True)
    ]
    return torch.cat(losses).view(labels.shape)

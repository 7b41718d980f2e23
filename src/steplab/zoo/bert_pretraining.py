"""BERT pretraining after NVIDIA's recipe: masked tokens plus next sentence, trained with LAMB."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR
from transformers import BertConfig, BertForPreTraining

from steplab.core.errors import InputError
from steplab.core.workload import Workload
from steplab.train.lamb import Lamb
from steplab.zoo.arguments import Attention, Count, OptionalCount
from steplab.zoo.losses import IGNORE, token_loss, widened

_MASK_TOKEN = 103
_MASKED_SHARE = 0.15


@dataclass(frozen=True)
class Phase:
    """One of the recipe's two phases."""

    max_masked: int
    rate: float
    warmup_share: float
    steps: int
    default_batch: int

    def rate_factor(self, step: int) -> float:
        """Linear warm-up, then the square root of the progress that remains."""
        progress = (step + 1) / self.steps
        if progress < self.warmup_share:
            return progress / self.warmup_share
        return max(0.0, 1 - progress) ** 0.5


PHASE_1 = Phase(max_masked=20, rate=0.006, warmup_share=0.2843, steps=7038, default_batch=8)
PHASE_2 = Phase(max_masked=80, rate=0.004, warmup_share=0.128, steps=1563, default_batch=2)


class MaskedOnlyBert(BertForPreTraining):
    """Runs the vocabulary-sized head only on the masked positions, about a sixth of the tokens."""

    def forward(
        self, input_ids: Tensor, token_type_ids: Tensor, positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        output = self.bert(input_ids, token_type_ids=token_type_ids)
        hidden = output.last_hidden_state
        masked = hidden.gather(1, positions[..., None].expand(-1, -1, hidden.shape[-1]))
        return self.cls(masked, output.pooler_output)


def workload(
    settings: dict[str, Any],
    *,
    seq_len: Count = 128,
    attention: Attention = None,
    layers: OptionalCount = None,
) -> Workload:
    """Phase 1 up to 128 tokens, phase 2 above."""
    settings = settings | {"use_cache": False, "attn_implementation": attention}
    if layers:
        settings["num_hidden_layers"] = layers
    config = BertConfig(**settings)
    if seq_len > config.max_position_embeddings:
        raise InputError(
            f"seq_len {seq_len} is beyond the model's {config.max_position_embeddings} positions"
        )
    phase = PHASE_1 if seq_len <= 128 else PHASE_2
    return Workload(
        model=lambda: MaskedOnlyBert(BertConfig(**settings)),
        batch=partial(_batch, config.vocab_size, seq_len, min(phase.max_masked, seq_len)),
        loss=_loss,
        optimizer=partial(_lamb, phase.rate),
        lr_schedule=lambda optimizer: LambdaLR(optimizer, lambda step: phase.rate_factor(step)),
        tokens=lambda batch: batch["input_ids"].numel(),
        default_batch=phase.default_batch,
    )


def _batch(vocabulary: int, seq_len: int, slots: int, n: int) -> dict[str, Tensor]:
    masked = min(slots, max(1, round(_MASKED_SHARE * seq_len)))
    tokens = torch.randint(_MASK_TOKEN + 1, vocabulary, (n, seq_len))
    positions = torch.rand(n, seq_len).argsort(dim=1)[:, :masked].sort(dim=1).values
    return {
        "input_ids": tokens.scatter(1, positions, _MASK_TOKEN),
        "token_type_ids": (torch.arange(seq_len) > torch.randint(seq_len, (n, 1))).long(),
        "positions": F.pad(positions, (0, slots - masked)),
        "labels": F.pad(tokens.gather(1, positions), (0, slots - masked), value=IGNORE),
        "next_sentence": torch.randint(2, (n,)),
    }


def _loss(model: nn.Module, batch: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    words, order = model(batch["input_ids"], batch["token_type_ids"], batch["positions"])
    total, count = token_loss(words, batch["labels"])
    # Both terms are divided by the count of masked tokens. Every sequence masks equally many, so
    # weighting its next-sentence loss by that number gives the plain mean over sequences.
    weights = (batch["labels"] != IGNORE).sum(dim=1)
    sentences = F.cross_entropy(widened(order), batch["next_sentence"], reduction="none")
    return total + (weights * sentences).sum(), count


def _lamb(rate: float, parameters: list[nn.Parameter]) -> Optimizer:
    parameters = list(parameters)
    # Biases and normalisation weights are exactly BERT's one-dimensional parameters.
    groups = [
        {"params": [p for p in parameters if p.ndim > 1], "weight_decay": 0.01},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return Lamb(groups, lr=rate, betas=(0.9, 0.999), eps=1e-6)

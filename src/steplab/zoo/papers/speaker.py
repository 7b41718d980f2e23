"""The speaker encoder of Wan et al. (2018): projected LSTMs over a spectrogram."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steplab.core.workload import Workload
from steplab.zoo.arguments import Count
from steplab.zoo.losses import widened

_MELS = 40
_SPEAKERS = 8
_COSINE_SCALE = 10.0


def angular(hidden: int, embedding: int, layers: int, *, seq_len: Count = 50) -> Workload:
    """The angular prototypical loss of Chung et al. (2020).

    Each utterance comes with the prototypes to choose among, so that one sample is a whole task.
    """
    return Workload(
        model=partial(SpeakerEncoder, hidden, embedding, layers),
        batch=lambda n: (
            torch.randn(n, seq_len, _MELS),
            torch.randn(n, _SPEAKERS, embedding),
            torch.randint(_SPEAKERS, (n,)),
        ),
        loss=_loss,
        default_batch=64,
    )


class SpeakerEncoder(nn.Module):
    """Embeds an utterance as the last frame's output."""

    def __init__(self, hidden: int, embedding: int, layers: int) -> None:
        super().__init__()
        inputs = [_MELS] + [embedding] * (layers - 1)
        self.lstms = nn.ModuleList(nn.LSTM(size, hidden, batch_first=True) for size in inputs)
        self.projections = nn.ModuleList(nn.Linear(hidden, embedding, bias=False) for _ in inputs)

    def forward(self, frames: Tensor) -> Tensor:
        for lstm, project in zip(self.lstms, self.projections, strict=True):
            frames = project(lstm(frames)[0])
        return frames[:, -1]


def _loss(model: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
    frames, prototypes, speakers = batch
    cosines = F.cosine_similarity(widened(model(frames))[:, None], widened(prototypes), dim=2)
    return F.cross_entropy(_COSINE_SCALE * cosines, speakers)

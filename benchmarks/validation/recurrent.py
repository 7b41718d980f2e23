"""A recurrent language model, of which the zoo has none."""

import torch
import torch.nn.functional as F
from torch import nn

import steplab


class WordModel(nn.Module):
    """The small model of Zaremba et al. (2014), on the vocabulary of the Penn Treebank."""

    def __init__(self, cell: str) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(10_000, 200), nn.Linear(200, 10_000)
        self.recurrent = {"lstm": nn.LSTM, "gru": nn.GRU}[cell](200, 200, 2, batch_first=True)

    def forward(self, words: torch.Tensor) -> torch.Tensor:
        return self.head(self.recurrent(self.words(words))[0])


def words(cell: str = "gru") -> steplab.Workload:
    return steplab.Workload(
        model=lambda: WordModel(cell),
        batch=lambda n: torch.randint(10_000, (n, 21)),
        loss=lambda model, text: F.cross_entropy(
            model(text[:, :-1]).flatten(0, 1), text[:, 1:].flatten()
        ),
    )

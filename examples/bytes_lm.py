"""A small language model over bytes, which learns from the source of Python's own argparse."""

import argparse
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import steplab

PAD = 256


class Lines(Dataset):
    """Lines padded to one length. Without `cache` it reads the whole file again for each."""

    def __init__(self, length: int, cache: bool) -> None:
        self.length, self.cache = length, cache
        self.lines = self.read()

    def read(self) -> list[list[int]]:
        lines = Path(argparse.__file__).read_bytes().splitlines()
        return [list(line.strip()) for line in lines if len(line.strip()) > 1]

    def __len__(self) -> int:
        return len(self.lines)

    def __getitem__(self, index: int) -> Tensor:
        line = (self.lines if self.cache else self.read())[index]
        return torch.tensor((line + [PAD] * self.length)[: self.length])


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norm1(x)).unflatten(-1, (3, -1, 32)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads.unbind(), is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(self.norm2(x))


class BytesLM(nn.Module):
    def __init__(self, width: int, layers: int, length: int) -> None:
        super().__init__()
        self.embed = nn.Embedding(PAD + 1, width)
        self.position = nn.Parameter(torch.zeros(length - 1, width))
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, PAD)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.norm(self.blocks(self.embed(tokens) + self.position)))


def loss(model: nn.Module, lines: Tensor) -> tuple[Tensor, Tensor]:
    """A sum and a count, so that every real byte weighs the same however the batch is split."""
    logits, wanted = model(lines[:, :-1]).flatten(0, 1), lines[:, 1:].flatten()
    total = F.cross_entropy(logits, wanted, ignore_index=PAD, reduction="sum")
    return total, (wanted != PAD).sum()


def workload(
    width: int = 128, layers: int = 2, length: int = 65, cache: bool = False
) -> steplab.Workload:
    data = Lines(length, cache)
    return steplab.Workload(
        model=lambda: BytesLM(width, layers, length),
        batch=lambda n: torch.stack([data[i] for i in torch.randint(len(data), (n,))]),
        loss=loss,
        loader=lambda n: DataLoader(data, batch_size=n, shuffle=True),
        tokens=lambda lines: lines[:, 1:].numel(),
    )

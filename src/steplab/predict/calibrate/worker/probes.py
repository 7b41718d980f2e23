"""Small random networks ("probes"), whose operators a calibration times.

They are generated from a seed and share no code with the zoo, so no model is predicted from a
calibration on that same model.
"""

import math
from collections.abc import Callable
from functools import partial
from random import Random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from steplab.core.workload import Workload

_ACTIVATIONS: list[Callable[[], nn.Module]] = [
    *(partial(kind, inplace=True) for kind in (nn.ReLU, nn.SiLU, nn.ReLU6, nn.Hardswish)),
    *(nn.ReLU, nn.GELU, nn.LeakyReLU),
]
_NORMS: dict[str, Callable[[int], nn.Module]] = {
    "batch": nn.BatchNorm2d,
    "group": partial(nn.GroupNorm, 4),
    "none": nn.Identity,
}
_SGD = partial(torch.optim.SGD, lr=1e-3)


class ProbeNetwork(NamedTuple):
    workload: Workload
    batch: int


def random_probe(number: int) -> ProbeNetwork:
    """Cycles through the kinds of network. Image and text networks come twice in a cycle, as their
    operators vary the most."""
    kinds = (_images, _text, _recommender, _images, _text, _sequences)
    return kinds[number % len(kinds)](Random(number))


def host_bound() -> list[ProbeNetwork]:
    """Deep, narrow networks. They do little arithmetic, so the host takes much of their steps."""
    return [
        _image_probe(Random(0), width=16, side=32, batch=4, blocks=6),
        _text_probe(Random(0), width=64, length=32, batch=4, words=256, layers=4),
    ]


def realistic() -> list[ProbeNetwork]:
    """Networks with the same mix of arithmetic and memory traffic as real models."""
    return [
        _image_probe(Random(1), width=48, side=96, batch=4, blocks=3),
        _text_probe(Random(1), width=384, length=64, batch=2, words=2000, layers=1),
    ]


def _log_uniform(rng: Random, low: int, high: int, multiple: int = 1) -> int:
    size = math.exp(rng.uniform(math.log(low), math.log(high)))
    return max(1, round(size / multiple)) * multiple


def _images(rng: Random) -> ProbeNetwork:
    side = rng.choice([16, 28, 32, 56, 64, 112, 128, 224])
    batch = _log_uniform(rng, 1, max(3, 1200 // side))
    width = _log_uniform(rng, 16, min(320, 16_000 // (side * math.isqrt(batch))), 8)
    return _image_probe(rng, width, side, batch, blocks=3)


def _image_probe(rng: Random, width: int, side: int, batch: int, blocks: int) -> ProbeNetwork:
    seed = rng.random()
    return ProbeNetwork(
        Workload(
            model=lambda: _image_net(Random(seed), width, blocks),
            batch=lambda n: (torch.randn(n, 3, side, side), torch.randint(100, (n,))),
            loss=_classify,
        ),
        batch,
    )


def _classify(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return F.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def _image_net(rng: Random, width: int, blocks: int) -> nn.Module:
    activation, norm = rng.choice(_ACTIVATIONS), rng.choice(["batch"] * 4 + ["group", "none"])

    def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Module:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, 1, groups, norm == "none")
        return nn.Sequential(conv, _NORMS[norm](outputs), activation())

    def inner(width: int, kind: int) -> nn.Module:
        if kind == 0:
            return unit(width, width, 3)
        if kind == 1:
            wider, kernel = width * rng.choice([1, 2, 3]), rng.choice([3, 3, 5, 7])
            depthwise = unit(wider, wider, kernel, groups=wider)
            return nn.Sequential(unit(width, wider, 1), depthwise, unit(wider, width, 1))
        return rng.choice(
            [
                nn.Sequential(
                    unit(width, width, 3, groups=rng.choice([2, 4, 8])), _SqueezeExcite(width)
                ),
                nn.Sequential(_Concatenated(unit(width, width, 3)), unit(2 * width, width, 1)),
                nn.Sequential(nn.AvgPool2d(3, 1, 1), unit(width, width, 1), _SqueezeExcite(width)),
                nn.Sequential(nn.ConvTranspose2d(width, width, 2, 2), nn.MaxPool2d(2)),
                nn.Sequential(nn.Upsample(scale_factor=2), nn.AvgPool2d(2)),
            ]
        )

    layers = [unit(3, width, rng.choice([3, 3, 7]), 2)]
    for index, kind in enumerate(rng.sample([0, 1, 2] * (blocks // 3), blocks)):
        layers.append(_Residual(inner(width, kind)))
        if index < 2:
            halving = [nn.MaxPool2d(3, 2, 1), unit(width, width, 3, 2, width), None, None]
            first = rng.choice(halving)
            kernel, stride = (1, 1) if first else (rng.choice([1, 3]), 2)
            layers += [first or nn.Identity(), unit(width, 2 * width, kernel, stride)]
            width *= 2
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(0.1), nn.Linear(width, 100)]
    return nn.Sequential(*layers, *head)


class _Residual(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return x + super().forward(x)


class _Concatenated(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([x, super().forward(x)], 1)


class _SqueezeExcite(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Conv2d(width, 8, 1), nn.ReLU(), nn.Conv2d(8, width, 1), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * super().forward(x.mean((2, 3), keepdim=True))


def _text(rng: Random) -> ProbeNetwork:
    width, length = _log_uniform(rng, 128, 1024, 64), _log_uniform(rng, 16, 384, 8)
    batch = _log_uniform(rng, 1, max(2, 400_000 // (width * length)))
    words = _log_uniform(
        rng, 500, min(8_000_000 // width, 2_000_000_000 // (width * length * batch))
    )
    return _text_probe(rng, width, length, batch, words, layers=1)


def _text_probe(
    rng: Random, width: int, length: int, batch: int, words: int, layers: int
) -> ProbeNetwork:
    style = [rng.random() < 0.5 for _ in range(4)]

    def model() -> nn.Module:
        blocks = (_TransformerBlock(width, *style) for _ in range(layers))
        return nn.Sequential(nn.Embedding(words, width), *blocks, nn.Linear(width, words))

    return ProbeNetwork(Workload(model, partial(_tokens, words, length), _classify), batch)


def _tokens(words: int, length: int, count: int) -> tuple[Tensor, Tensor]:
    return torch.randint(words, (count, length)), torch.randint(words, (count, length))


class _TransformerBlock(nn.Module):
    """Uses either torch's fused operators, or the same work written with simple ones."""

    def __init__(self, width: int, fused: bool, dropout: bool, gated: bool, causal: bool) -> None:
        super().__init__()
        self.fused, self.gated, self.causal = fused, gated, causal
        self.drop = nn.Dropout(0.1 * dropout)
        self.norms = nn.ModuleList((nn.RMSNorm if gated else nn.LayerNorm)(width) for _ in "ab")
        self.qkv, self.out = nn.Linear(width, 3 * width, not gated), nn.Linear(width, width)
        self.up = nn.Linear(width, 4 * width, not gated)
        self.down = nn.Linear((2 if gated else 4) * width, width, not gated)

    def forward(self, x: Tensor) -> Tensor:
        heads = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.drop(self.out(self._attend(*heads.unbind()).transpose(1, 2).flatten(2)))
        return x + self.drop(self.down(self._activate(self.up(self.norms[1](x)))))

    def _attend(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self.fused:
            return F.scaled_dot_product_attention(q, k, v, None, self.drop.p, self.causal)
        scores = q @ k.mT / 8
        if self.causal:
            ahead = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
            scores = scores.masked_fill(ahead, -1e4)
        return self.drop(scores.softmax(-1)) @ v

    def _activate(self, x: Tensor) -> Tensor:
        if self.gated:
            half = x.shape[-1] // 2
            return F.silu(x[..., :half]) * x[..., half:]
        if self.fused:
            return F.gelu(x)
        return 0.5 * x * (1 + torch.tanh(0.8 * (x + 0.04 * x.pow(3))))


def _sequences(rng: Random) -> ProbeNetwork:
    width, length = _log_uniform(rng, 64, 768, 32), _log_uniform(rng, 8, 24)
    cell, batch = rng.choice([nn.LSTM, nn.LSTM, nn.GRU]), _log_uniform(rng, 2, 48)

    def model() -> nn.Module:
        recurrent = _RnnOutputs(cell(width, width, batch_first=True))
        return nn.Sequential(nn.Embedding(500, width), recurrent, nn.Linear(width, 500))

    return ProbeNetwork(Workload(model, partial(_tokens, 500, length), _classify), batch)


class _RnnOutputs(nn.Sequential):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x)[0]


def _recommender(rng: Random) -> ProbeNetwork:
    width, rows = rng.choice([16, 32, 64, 128]), _log_uniform(rng, 2000, 100_000)
    lookups, sparse = _log_uniform(rng, 1, 20), rng.random() < 0.6
    model = partial(_Recommender, rows, width, _log_uniform(rng, 64, 1024, 32), sparse)

    def batch(n: int) -> tuple[Tensor, Tensor]:
        return torch.randint(rows, (n, 4 + lookups)), torch.rand(n, 1).round()

    def loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
        return F.binary_cross_entropy(model(batch[0]).sigmoid(), batch[1])

    return ProbeNetwork(Workload(model, batch, loss, _SGD), _log_uniform(rng, 128, 4096))


class _Recommender(nn.Module):
    def __init__(self, rows: int, width: int, hidden: int, sparse: bool) -> None:
        super().__init__()
        self.fields = nn.Embedding(rows, width, sparse=sparse)
        self.bag = nn.EmbeddingBag(rows, width, mode="sum", sparse=sparse)
        layers = nn.Linear(width + 10, hidden), nn.BatchNorm1d(hidden), nn.ReLU()
        self.top = nn.Sequential(*layers, nn.Linear(hidden, hidden // 2), nn.Linear(hidden // 2, 1))

    def forward(self, ids: Tensor) -> Tensor:
        vectors = torch.cat([self.fields(ids[:, :4]), self.bag(ids[:, 4:])[:, None]], 1)
        left, right = torch.tril_indices(5, 5, -1, device=ids.device)
        pairs = (vectors @ vectors.mT)[:, left, right]
        return self.top(torch.cat([vectors.pow(2).sum(1), pairs], 1))

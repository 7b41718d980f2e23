"""Plain modules that tensor parallelism has to work out from their graphs."""

import torch
import torch.nn.functional as F
from layout_models import sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import steplab

WIDTH, HEADS, HEAD = 16, 4, 4


class Grouped(nn.Module):
    """Separate projections, rotary positions, and a learned bias and gain for each head."""

    def __init__(self, kv_heads=2):
        super().__init__()
        self.kv_heads = kv_heads
        self.q, self.o = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.k, self.v = nn.Linear(WIDTH, kv_heads * HEAD), nn.Linear(WIDTH, kv_heads * HEAD)
        self.slope, self.gain = (nn.Parameter(torch.rand(HEADS, 1, 1)) for _ in range(2))

    def forward(self, x):
        n, length, _ = x.shape
        places = torch.arange(length, dtype=x.dtype)[:, None]
        q = self.q(x).view(n, length, HEADS, -1).transpose(1, 2)
        k, v = (f(x).view(n, length, self.kv_heads, -1).transpose(1, 2) for f in (self.k, self.v))
        q, k = (t * places.cos() + t.roll(HEAD // 2, -1) * places.sin() for t in (q, k))
        bias = -self.slope * (places - places.T).abs()
        mixed = F.scaled_dot_product_attention(q * self.gain, k, v, bias, enable_gqa=True)
        return self.o(mixed.transpose(1, 2).reshape(n, length, WIDTH))


class Interleaved(nn.Module):
    """Each head's q, k and v lie together, and samples and heads share a dimension."""

    def __init__(self):
        super().__init__()
        self.qkv, self.o = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.register_buffer("slopes", torch.rand(HEADS, 1, 1))

    def forward(self, x):
        n, length, _ = x.shape
        fused = self.qkv(x).view(n, length, HEADS, 3, HEAD).transpose(1, 2)
        q, k, v = (fused[..., i, :].reshape(n * HEADS, length, HEAD) for i in range(3))
        alibi = self.slopes.repeat(n, 1, 1) * torch.arange(length)
        mixed = torch.baddbmm(alibi, q, k.mT).softmax(-1) @ v
        return self.o(mixed.view(n, HEADS, length, HEAD).transpose(1, 2).flatten(2))


class UnequalFused(nn.Module):
    """Slices one projection for grouped queries, and checks its shapes."""

    def __init__(self):
        super().__init__()
        self.heads = HEADS
        self.qkv, self.o = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        fused = self.qkv(x)
        parts = fused[..., :WIDTH], fused[..., WIDTH : WIDTH + 8], fused[..., WIDTH + 8 :]
        q, k, v = (t.unflatten(-1, (-1, HEAD)).transpose(1, 2) for t in parts)
        k, v = (t.repeat_interleave(2, dim=1) for t in (k, v))
        scores = torch.einsum("bhqd,bhkd->bhqk", q, k)
        assert scores.shape[1] == self.heads
        return self.o((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))


class Unsplittable(nn.Module):
    """On a part of the features, each variant would give other numbers or fail late."""

    def __init__(self, variant):
        super().__init__()
        self.variant = variant
        self.up, self.down = nn.Linear(WIDTH, 32), nn.Linear(32, WIDTH)

    def forward(self, x):
        h = self.up(x)
        if self.variant == "checkpoint":  # recomputed where no call is edited
            return self.down(
                checkpoint(lambda t: t.view(-1, 32).tanh(), h, use_reentrant=False).view_as(h)
            )
        if self.variant == "scale":
            return self.down(h.tanh() * h.shape[-1] ** -0.5)
        return self.down(h.softmax(-1) if self.variant == "softmax" else h.cumsum(-1).tanh())


class Adapted(nn.Module):
    """A frozen layer with LoRA's two factors."""

    def __init__(self, features, outputs):
        super().__init__()
        self.base = nn.Linear(features, outputs).requires_grad_(False)
        self.a, self.b = nn.Linear(features, 2, bias=False), nn.Linear(2, outputs, bias=False)

    def forward(self, x):
        return self.base(x) + self.b(self.a(x))


class Casting(nn.Linear):
    def forward(self, x):
        return x @ self.weight.type_as(x).T + self.bias


class Mixer(nn.Module):
    def __init__(self, mix, dropout=0.0):
        super().__init__()
        self.norm, self.mix, self.drop = nn.LayerNorm(WIDTH), mix, nn.Dropout(dropout)
        layers = Casting(WIDTH, 32), nn.GELU(), nn.Dropout(dropout), Casting(32, WIDTH)
        self.mlp = nn.Sequential(*layers)

    def forward(self, x):
        x = x + self.drop(self.mix(self.norm(x)))
        return x + self.mlp(x)


class Stack(nn.Module):
    """Its vocabulary is odd, and so is the length of most batches."""

    def __init__(self, block):
        super().__init__()
        self.table, self.head = nn.Embedding(21, WIDTH, padding_idx=12), nn.Linear(WIDTH, 21)
        self.blocks = nn.ModuleList(block() for _ in range(2))

    def forward(self, ids):
        x = self.table(ids)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Decoder(nn.TransformerDecoderLayer):
    def __init__(self):
        super().__init__(WIDTH, HEADS, 32, 0.0, batch_first=True)

    def forward(self, x):
        n, length, _ = x.shape
        by_head = torch.arange(n * HEADS * length * 2).view(n * HEADS, length, 2).sin().to(x)
        memory = torch.arange(n * 2 * WIDTH).view(n, 2, WIDTH).cos().to(x)
        return super().forward(x, memory, memory_mask=by_head)


BLOCKS = {
    "grouped": lambda: Mixer(Grouped()),
    "one-kv-head": lambda: Mixer(Grouped(kv_heads=1)),
    "interleaved": lambda: Mixer(Interleaved()),
    "unequal": lambda: Mixer(UnequalFused()),
    "lora": lambda: Mixer(nn.Sequential(Adapted(WIDTH, 32), nn.ReLU(), Adapted(32, WIDTH))),
    "encoder": lambda: nn.TransformerEncoderLayer(WIDTH, HEADS, 32, 0.0, batch_first=True),
    "decoder": Decoder,
    "checkpoint": lambda: Mixer(Unsplittable("checkpoint")),
    "scale": lambda: Mixer(Unsplittable("scale")),
    "softmax": lambda: Mixer(Unsplittable("softmax")),
    "cumsum": lambda: Mixer(Unsplittable("cumsum")),
    "mixes-positions": lambda: Mixer(nn.Softmax(dim=1)),
    "dropout": lambda: Mixer(Grouped(), dropout=0.5),
}


def batch(n):
    return torch.randint(21, (n, int(torch.randint(5, 9, ()))))


def loss(model, ids):
    logits = model(ids)[:, :-1].transpose(1, 2)
    return F.cross_entropy(logits, ids[:, 1:], ignore_index=3, label_smoothing=0.1)


def stack(block, tp_plan=None):
    return steplab.Workload(
        model=lambda: Stack(BLOCKS[block]), batch=batch, loss=loss, optimizer=sgd, tp_plan=tp_plan
    )


def chain(*widths):
    def build():
        layers = [nn.Linear(*pair) for pair in zip((8, *widths), widths, strict=False)]
        return nn.Sequential(*[each for layer in layers for each in (layer, nn.ReLU(True))][:-1])

    return steplab.Workload(
        model=build,
        batch=lambda n: torch.randn(n, 8),
        loss=lambda model, x: model(x).square().mean(),
        optimizer=sgd,
    )

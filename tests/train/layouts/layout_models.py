"""Small language models whose samples have uneven numbers of labelled tokens."""

import torch
import torch.nn.functional as F
from torch import nn

import steplab

VOCABULARY, LENGTH, WIDTH = 64, 16, 32
_DECODER = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
}
CONFIGS = {
    "llama": _DECODER,
    "qwen3": _DECODER | {"tie_word_embeddings": True},
    "gpt2": {"n_embd": WIDTH, "n_layer": 2, "n_head": 4, "n_positions": LENGTH}
    | dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0),
    "mixtral": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
}
MODELS = [*CONFIGS, "plain"]


class PlainAttention(nn.Module):
    def __init__(self, heads):
        super().__init__()
        self.heads = heads
        self.first, self.second = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        n, length, width = x.shape
        parts = self.first(x).split(width, dim=2)
        q, k, v = (
            t.view(n, length, self.heads, width // self.heads).transpose(1, 2) for t in parts
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.second(mixed.transpose(1, 2).reshape(n, length, width))


class PlainBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = nn.LayerNorm(WIDTH), PlainAttention(4), nn.LayerNorm(WIDTH)
        self.d, self.e = nn.Linear(WIDTH, 96), nn.Linear(48, WIDTH)

    def forward(self, x):
        x = x + self.b(self.a(x))
        gate, up = self.d(self.c(x)).chunk(2, dim=-1)
        return x + self.e(F.silu(gate) * up)


class PlainDecoder(nn.Module):
    """Fused projections, sizes written into its views, tied embeddings, and names that say
    nothing."""

    def __init__(self):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.stack = nn.ModuleList(PlainBlock() for _ in range(2))
        self.last, self.out = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)
        nn.init.normal_(self.tokens.weight, std=0.2)
        self.out.weight = self.tokens.weight

    def forward(self, ids):
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1], device=ids.device))
        for block in self.stack:
            x = block(x)
        return self.out(self.last(x))


def from_config(model_type, settings):
    import transformers

    common = {"vocab_size": VOCABULARY, "use_cache": False, "initializer_range": 0.1}
    common |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    config = transformers.AutoConfig.for_model(model_type, **common | settings)
    return transformers.AutoModelForCausalLM.from_config(config)


def batch(n):
    ids = torch.randint(VOCABULARY, (n, LENGTH))
    labelled = torch.arange(LENGTH) < torch.randint(2, LENGTH + 1, (n, 1))
    return {"ids": ids, "labels": ids.masked_fill(~labelled, -100)}


def loss(model, batch):
    output = model(batch["ids"])
    logits, labels = getattr(output, "logits", output)[:, :-1], batch["labels"][:, 1:]
    logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
    total = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")
    return total, (labels != -100).sum()


def sgd(parameters):
    """Unlike Adam, it does not hide a gradient that is wrong by a factor."""
    return torch.optim.SGD(parameters, lr=0.3, momentum=0.9)


def workload(model="llama", **settings):
    settings = CONFIGS.get(model, {}) | settings
    build = PlainDecoder if model == "plain" else lambda: from_config(model, settings)
    return steplab.Workload(model=build, batch=batch, loss=loss, optimizer=sgd, default_batch=2)

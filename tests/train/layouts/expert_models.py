"""Tiny expert models of transformers, and plain ones that do what those never do."""

import torch
import torch.nn.functional as F
from layout_models import VOCABULARY, WIDTH, batch, from_config, loss, sgd
from torch import nn

import steplab

_DECODER = {
    "hidden_size": WIDTH,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
}
_LOCAL = _DECODER | {"num_local_experts": 4}
_QWEN = _DECODER | {"num_experts": 4, "moe_intermediate_size": 16}
_GROUPED = _DECODER | {"n_routed_experts": 8, "moe_intermediate_size": 16, "n_group": 2}
_GROUPED |= {"topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4}
ARCHITECTURES = {
    "mixtral": _LOCAL,
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 16},
    "qwen3_moe": _QWEN,
    "olmoe": _DECODER | {"num_experts": 4},
    "deepseek_v3": _GROUPED | _LATENT | {"v_head_dim": 8, "num_key_value_heads": 4},
    "glm4_moe": _GROUPED | {"head_dim": 8},
    "gpt_oss": _LOCAL | {"head_dim": 8, "sliding_window": 8},
    "granitemoe": _LOCAL,
    "phimoe": _LOCAL | {"router_jitter_noise": 0.0},
    "llama4_text": _LOCAL | {"intermediate_size_mlp": 48, "head_dim": 8},
    "jetmoe": {"hidden_size": WIDTH, "intermediate_size": 48, "num_hidden_layers": 2}
    | {"num_key_value_heads": 2, "kv_channels": 8, "num_local_experts": 4},
    "dbrx": {"d_model": WIDTH, "n_heads": 4, "n_layers": 2}
    | {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}}
    | {"ffn_config": {"ffn_hidden_size": 16, "moe_num_experts": 4, "moe_top_k": 2}},
}


def of_transformers(model_type, loss=loss, batch=batch, **settings):
    settings = ARCHITECTURES[model_type] | settings
    return steplab.Workload(
        model=lambda: from_config(model_type, settings), batch=batch, loss=loss, optimizer=sgd
    )


class Bank(nn.Module):
    """Its names say nothing, its loops have fixed lengths, and one weight serves all experts."""

    def __init__(self, n=4):
        super().__init__()
        self.n, self.k = n, 2
        self.a = nn.Parameter(torch.randn(n, WIDTH, 16) * 0.2)
        self.b = nn.Parameter(torch.randn(n, 16, WIDTH) * 0.2)
        self.gain = nn.Parameter(torch.ones(16))

    def forward(self, x, chosen, gates):
        out = torch.zeros_like(x)
        for expert in range(self.n):
            for slot in range(self.k):
                if len(rows := (chosen[:, slot] == expert).nonzero()[:, 0]):
                    inner = F.silu(x[rows] @ self.a[expert]) * self.gain
                    out = out.index_add(0, rows, inner @ self.b[expert] * gates[rows, slot, None])
        return out


class RoutedLayer(nn.Module):
    def __init__(self, bank, reachable):
        super().__init__()
        self.router, self.bank = nn.Linear(WIDTH, reachable), bank()

    def forward(self, x):
        tokens = x.flatten(0, 1)
        gates, chosen = self.router(tokens).softmax(-1).topk(2)
        return x + self.bank(tokens, gates=gates, chosen=self.choose(chosen)).view_as(x)

    def choose(self, chosen):
        return chosen


class RoutedModel(nn.Module):
    """Its routers choose among the first `reachable` experts only."""

    def __init__(self, bank=Bank, reachable=4, layer=RoutedLayer):
        super().__init__()
        self.tokens, self.out = nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, VOCABULARY)
        self.layers = nn.ModuleList(layer(bank, reachable) for _ in range(3))

    def forward(self, ids):
        x = self.tokens(ids)
        for number, layer in enumerate(self.layers):
            if self.runs(number, ids):
                x = layer(x)
        return self.out(x)

    def runs(self, number, ids):
        return True


class SkippingModel(RoutedModel):
    """LayerDrop, decided by the data so that a plain loop skips the same layers."""

    def runs(self, number, ids):
        return ids[0, number] % 2 == 0


def decaying_sgd(parameters):
    """Weight decay tells a gradient of zeros from none."""
    return torch.optim.SGD(parameters, lr=0.3, momentum=0.9, weight_decay=0.05)


def plain(model=RoutedModel, loss=loss, batch=batch, **settings):
    return steplab.Workload(
        model=lambda: model(**settings), batch=batch, loss=loss, optimizer=decaying_sgd
    )

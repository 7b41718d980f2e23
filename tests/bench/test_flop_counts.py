"""Useful FLOPs, of real steps and of recorded ones, against counts by hand."""

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint

import steplab
from steplab.predict.recording import record
from steplab.train.flops import count_flops


def training_flops(forward):
    return count_flops(lambda: forward().sum().backward())


def test_a_grouped_convolution():
    layer, images = nn.Conv2d(8, 8, 3, padding=1, groups=8), torch.randn(2, 8, 5, 5)
    forward = 2 * (2 * 8 * 25) * 9
    assert training_flops(lambda: layer(images)) == 2 * forward
    assert training_flops(lambda: layer(images.requires_grad_())) == 3 * forward


def test_fused_attention_counts_as_the_products_that_it_stands_for():
    q, k, v = (torch.randn(2, 4, 16, 8, requires_grad=True) for _ in range(3))
    by_hand = training_flops(lambda: (q @ k.mT).softmax(-1) @ v)
    assert by_hand == 3 * 2 * (2 * 2 * 4 * 16 * 16 * 8)
    assert training_flops(lambda: nn.functional.scaled_dot_product_attention(q, k, v)) == by_hand


def test_a_recurrent_layer():
    layer, steps = nn.LSTM(8, 16), torch.randn(5, 2, 8, requires_grad=True)
    assert training_flops(lambda: layer(steps)[0]) == 3 * 2 * 10 * (4 * 16 * (8 + 16))


def step_flops(workload, **setup):
    """Of a real step, and of recordings for a CPU and for a GPU."""
    trainer = steplab.Trainer(workload, device="cpu", batch=2, **setup)
    real = count_flops(lambda: trainer.step(workload.batch(2)))
    return {real, *(record(workload, on, batch=2, **setup).model_flops for on in ("cpu", "cuda"))}


def layers(loss=lambda model, x: model(x).square().mean(), optimizer=None):
    def model():
        return nn.Sequential(nn.Linear(16, 16, bias=False), nn.Linear(16, 16, bias=False))

    return steplab.Workload(model, lambda n: torch.randn(n, 16), loss, optimizer)


PRODUCT = 2 * 2 * 16 * 16


def test_the_optimizer_and_recomputation_do_not_count():
    assert step_flops(layers(optimizer=torch.optim.Muon)) == {5 * PRODUCT}
    assert step_flops(layers(), recompute=True) == {5 * PRODUCT}


def test_a_gradient_penalty_counts():
    def loss(model, x):
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        return slope.square().sum()

    # Two products forward, two for the slope, and three gradients of those.
    assert step_flops(layers(loss)) == {7 * PRODUCT}


AT = torch.arange(16)
CAUSAL = AT[:, None] >= AT
WINDOW = CAUSAL & (AT[:, None] - AT < 4)
ADDED = torch.zeros(16, 16).masked_fill(~WINDOW, -1e4)
attend = nn.functional.scaled_dot_product_attention


def written_out(mask):
    return lambda q, k, v: nn.functional.dropout(mask(q @ k.mT / 3).softmax(-1), 0.5) @ v


ATTENTION = {
    "causal": (CAUSAL, lambda *qkv: attend(*qkv, is_causal=True)),
    "dropout": (CAUSAL, lambda *qkv: attend(*qkv, is_causal=True, dropout_p=0.5)),
    "booleans": (WINDOW, lambda *qkv: attend(*qkv, WINDOW)),
    "added": (WINDOW, written_out(lambda s: s + ADDED)),
    "filled": (WINDOW, written_out(lambda s: s.masked_fill(~WINDOW, -torch.inf))),
    "where": (WINDOW, written_out(lambda s: torch.where(WINDOW, s, -1e9))),
    "two": (
        WINDOW & (AT < 9),
        written_out(lambda s: (s + ADDED).masked_fill_(AT >= 9, -1e4)),
    ),
    "bias": (CAUSAL | True, written_out(lambda s: s - 5 * AT)),
    "reentrant": (WINDOW, lambda *qkv: checkpoint(attend, *qkv, WINDOW, use_reentrant=True)),
    "checkpoint": (
        WINDOW,
        lambda *qkv: checkpoint(written_out(lambda s: s + ADDED), *qkv, use_reentrant=False),
    ),
}


@pytest.mark.parametrize("name", ATTENTION)
def test_attention_counts_the_pairs_that_its_mask_leaves(name):
    kept, attention = ATTENTION[name]
    q, k, v = (torch.randn(2, 4, 16, 8, requires_grad=True) for _ in range(3))
    assert training_flops(lambda: attention(q, k, v)) == 3 * 2 * 2 * (2 * 4 * 8) * kept.sum()


def test_torch_s_own_attention_layer():
    layer, x = nn.MultiheadAttention(8, 2), torch.randn(16, 3, 8)
    saved = training_flops(lambda: layer(x, x, x)[0])
    saved -= training_flops(lambda: layer(x, x, x, attn_mask=~WINDOW)[0])
    assert saved == 3 * 2 * 2 * (3 * 8) * (~WINDOW).sum()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attention():
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    mask = create_block_mask(lambda b, h, q, k: (q >= k) & (q - k < 4), 1, 1, 16, 16, "cpu")
    q = torch.randn(2, 4, 16, 8)
    with torch.compiler.set_stance("force_eager"):
        found = count_flops(lambda: flex_attention(q, q, q, block_mask=mask))
    assert found == 2 * 2 * (2 * 4 * 8) * WINDOW.sum()


def language_model(kind, length, attention="sdpa", experts=None, **settings):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "vocab_size": 64, "head_dim": 8}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_hidden_layers": 1}
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **sizes | settings)
    options = {"attn_implementation": attention, "experts_implementation": experts}
    return steplab.Workload(
        lambda: transformers.AutoModelForCausalLM.from_config(config, **options),
        lambda n: torch.randint(3, 64, (n, length)),
        lambda model, tokens: model(tokens).logits.square().mean(),
    )


def by_hand(length, pairs, mlp_weights):
    """Two samples. The rotary embedding's product, if it is one, is within the tests' tolerance."""
    weights = 4 * 16 * 16 + mlp_weights + 16 * 64
    return pytest.approx(2 * (6 * length * weights + 12 * 16 * int(pairs)), rel=1e-3)


@pytest.mark.parametrize("experts", ["eager", "grouped_mm", "batched_mm"])
def test_only_a_token_s_own_experts_count(experts):
    workload = language_model("mixtral", 16, experts=experts, num_local_experts=8)
    for found in step_flops(workload):
        assert found == by_hand(16, CAUSAL.sum(), 16 * 8 + 2 * 3 * 16 * 32)


def test_experts_that_all_run_on_every_token():
    workload = language_model("llama4_text", 16, num_local_experts=8, attention_chunk_size=8)
    for found in step_flops(workload):  # one of the eight, and the shared one
        assert found == by_hand(16, 2 * 36, 16 * 8 + 2 * 3 * 16 * 32)


def test_experts_whose_outputs_are_gated():
    up, down = (torch.randn(8, 16, 16, requires_grad=True) for _ in range(2))
    x, scores = torch.randn(2, 16, requires_grad=True), torch.randn(2, 8)

    def forward():
        top, chosen = scores.topk(2)
        gates = torch.zeros_like(scores).scatter(1, chosen, top.softmax(-1))
        return (x.expand(8, 2, 16) @ up).relu() @ down * gates.T[..., None]

    assert training_flops(forward) == 2 * 3 * 2 * PRODUCT


GATES = {
    "scattered": lambda top, at: torch.zeros(2, 8).scatter(1, at, top),
    "one-hot": lambda top, at: (nn.functional.one_hot(at, 8) * top[..., None]).sum(1),
    "masked": lambda top, at: torch.full((2, 8), -torch.inf).scatter(1, at, top).softmax(-1),
}
MIXES = {
    "loop": lambda gates, ys: sum(gates[:, i, None] * y for i, y in enumerate(ys)),
    "stack": lambda gates, ys: torch.stack(list(ys), 1) * gates[..., None],
}


@pytest.mark.parametrize("mix", MIXES)
@pytest.mark.parametrize("gates", GATES)
def test_a_loop_over_all_experts(gates, mix):
    experts = [nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16)) for _ in range(8)]
    x = torch.randn(2, 16, requires_grad=True)

    def forward():
        return MIXES[mix](GATES[gates](*torch.randn(2, 8).topk(2)), (each(x) for each in experts))

    assert training_flops(forward) == 2 * 3 * 2 * PRODUCT


def test_a_top_k_of_one_layer_s_outputs_is_no_router():
    layer, x = nn.Linear(16, 16), torch.randn(2, 16, requires_grad=True)

    def forward():
        kept = torch.zeros(2, 16).scatter(1, torch.randn(2, 16).topk(2).indices, 1.0)
        return layer(x) * kept

    assert training_flops(forward) == 3 * PRODUCT


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_a_sliding_window_also_where_its_mask_is_too_large_to_record(attention):
    for found in step_flops(language_model("mistral", 16, attention, sliding_window=4)):
        assert found == by_hand(16, WINDOW.sum(), 3 * 16 * 32)
    long = record(language_model("mistral", 8192, attention, sliding_window=512), batch=2)
    assert long.model_flops == by_hand(8192, 512 * 513 // 2 + (8192 - 512) * 512, 3 * 16 * 32)
    assert not any("mask" in note for note in long.notes)


def test_costly_operators_without_a_count_are_named():
    @torch.library.custom_op("flop_counts::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    twice.register_fake(torch.empty_like)
    workload = layers(lambda model, x: torch.fft.rfft(model(twice(x))).abs().mean())
    result = steplab.bench(layers(lambda m, x: torch.fft.rfft(m(x)).abs().mean()), steps=2)
    assert any("no FLOP count: aten::_fft_c2c, aten::_fft_r2c" in note for note in result.notes)
    assert "flop_counts::twice" in record(workload, "cpu").notes[0]

"""What particular models of the zoo must do beyond training."""

import sys

import pytest
import torch
from torch.utils._pytree import tree_map
from transformers import BigBirdForMaskedLM, ReformerForMaskedLM

from steplab.core.errors import Unsupported
from steplab.zoo import catalogue
from steplab.zoo.huggingface import built_in
from steplab.zoo.load import load


def built(name, **arg):
    torch.manual_seed(0)
    workload = load(name, arg, "tiny")
    return workload, workload.model()


def seeded_loss(workload, model, batch, seed=1):
    torch.manual_seed(seed)
    return workload.loss(model, batch)[0]


def gradient(model, loss):
    model.zero_grad()
    loss.backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def test_reformer_gradient_is_the_slope_of_its_loss():
    workload, model = built("hf_Reformer")
    model, batch = model.double(), workload.batch(2)
    slope = gradient(model, seeded_loss(workload, model, batch))
    used = [p for p in model.parameters() if p.grad is not None]
    start, direction = torch.nn.utils.parameters_to_vector(used), torch.randn_like(slope)
    ends = []
    for step in (1e-8, -1e-8):
        torch.nn.utils.vector_to_parameters(start + step * direction, used)
        ends.append(seeded_loss(workload, model, batch).item())
    assert (ends[0] - ends[1]) / 2e-8 == pytest.approx((slope @ direction).item(), rel=1e-5)


def test_reformer_without_dropout_is_transformers_own():
    workload, model = built("hf_Reformer")
    settings = {
        key: 0.0 if "dropout_prob" in key else v for key, v in model.config.to_dict().items()
    }
    model, batch = built_in("reformer", "masked-lm", settings).model(), workload.batch(2)
    stock = ReformerForMaskedLM(model.config).train()
    stock.load_state_dict(model.state_dict())
    ours, theirs = (gradient(each, seeded_loss(workload, each, batch)) for each in (model, stock))
    assert (ours - theirs).norm() < 1e-6 * theirs.norm()


def test_reformer_backward_may_follow_a_later_forward():
    workload, model = built("hf_Reformer")
    batch = workload.batch(2)
    at_once = gradient(model, seeded_loss(workload, model, batch))
    first, second = (seeded_loss(workload, model, batch, seed) for seed in (1, 2))
    assert first != second
    assert torch.equal(gradient(model, first), at_once)


def test_reformer_hashes_alike_in_fp32_and_fp64():
    workload, model = built("hf_Reformer")
    batch = workload.batch(2)
    narrow = gradient(model, seeded_loss(workload, model, batch))
    wide = gradient(model.double(), seeded_loss(workload, model, batch))
    assert (narrow - wide).norm() < 1e-5 * wide.norm()


@pytest.mark.parametrize("seq_len", [32, 1024])
def test_big_bird_is_sparse_with_transformers_own_blocks(seq_len):
    config = built("hf_BigBird")[1].config
    config.max_position_embeddings = 4096
    model = built_in("big_bird", "masked-lm", config.to_dict(), seq_len=seq_len).model()
    stock = BigBirdForMaskedLM(config).train()
    stock.load_state_dict(model.state_dict())
    tokens, logits = torch.randint(3, 60, (1, seq_len)), []
    for each in (stock, model, model):
        torch.manual_seed(1)
        logits.append(each(tokens).logits)
    assert model.bert.attention_type == "block_sparse"
    assert torch.equal(logits[0], logits[1]) and torch.equal(logits[0], logits[2])


def test_tiny_big_bird_stays_sparse():
    workload, model = built("hf_BigBird")
    workload.loss(model, workload.batch(2))
    assert model.bert.attention_type == "block_sparse"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["hf_BigBird", "hf_Reformer", "openai/gpt-oss-20b"])
def test_repaired_model_compiles_to_the_same_gradient(name):
    workload, model = built(name)
    batch = workload.batch(2)
    eager = gradient(model, seeded_loss(workload, model, batch))
    compiled = torch.compile(model, backend="aot_eager")
    assert (gradient(model, seeded_loss(workload, compiled, batch)) - eager).norm() < (
        1e-5 * eager.norm()
    )


@pytest.mark.parametrize(
    "name", [name for name, entry in catalogue.entries().items() if entry.extra == "graphs"]
)
def test_graphs_of_a_batch_do_not_touch(name):
    pytest.importorskip("torch_geometric")
    workload, model = built(name)
    batch = workload.batch(3)
    alone = [workload.loss(model, tree_map(lambda t, i=i: t[i : i + 1], batch)) for i in range(3)]
    assert workload.loss(model, batch).item() == pytest.approx(sum(alone).item() / 3, rel=1e-5)


@pytest.mark.parametrize(
    ("name", "extra"), [("basic_gnn_gcn", "graphs"), ("stable_diffusion_unet", "diffusers")]
)
def test_missing_extra_names_the_command(name, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, catalogue.EXTRAS[extra], None)
    assert catalogue.modules_for(name) == []
    with pytest.raises(Unsupported, match=rf'pip install "\.\[{extra}\]"'):
        load(name)

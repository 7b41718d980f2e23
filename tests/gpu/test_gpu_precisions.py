"""mixed-bf16, float8 and the attention kernels on a real device."""

import pytest
import torch
import torch.nn.functional as F
from devices import DEVICE, ON, REHEARSAL, cuda_only, needs_gpu
from torch import nn
from torch.profiler import ProfilerActivity, profile

import steplab
from steplab.core.errors import Unsupported
from steplab.train import float8

pytestmark = needs_gpu
WIDTH = 128
OPERATORS = {"flash": "flash", "cudnn": "cudnn_attention", "efficient": "efficient_attention"}


class AttentionBlock(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.norm, self.dropout = nn.LayerNorm(WIDTH), dropout
        self.first, self.second = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        heads = self.first(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(*heads, dropout_p=self.dropout, is_causal=True)
        return x + F.dropout(self.second(mixed.transpose(1, 2).flatten(2)), self.dropout)


def trained(length=64, dropout=0.0, **keys):
    """The last of three steps' gradients, the names of its operators, and the trainer's notes."""
    workload = steplab.Workload(
        model=lambda: nn.Sequential(*(AttentionBlock(dropout) for _ in range(2))),
        batch=lambda n: torch.randn(n, length, WIDTH),
        loss=lambda model, x: (model(x).float() - 1).square().mean(),
        optimizer=lambda weights: torch.optim.SGD(weights, lr=0.1),
    )
    trainer = steplab.Trainer(workload, device=DEVICE, batch=3, **keys)
    torch.manual_seed(1)
    for _ in range(2):
        trainer.step(workload.batch(3))
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        trainer.step(workload.batch(3))
    gradients = torch.cat([grad.flatten() for _, grad in trainer.named_gradients()])
    assert gradients.dtype == torch.float32
    return gradients, " ".join({each.name for each in profiler.events()}), trainer.report.notes


def distance(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize(
    "keys",
    [{}, pytest.param({"compile": "inductor", "compile_mode": "reduce-overhead"}, marks=cuda_only)],
)
def test_mixed_bf16_is_close_to_fp32(keys):
    assert 1e-4 < distance(trained(precision="mixed-bf16", **keys)[0], trained()[0]) < 0.03


@pytest.mark.parametrize("precision", ["fp8", "fp8-rowwise"])
@pytest.mark.parametrize("length", [64, 7])
@pytest.mark.parametrize("compile", ["none", pytest.param("inductor", marks=cuda_only)])
def test_float8_uses_the_devices_kernels_for_any_number_of_tokens(precision, length, compile):
    found, operators, notes = trained(length, precision=precision, compile=compile)
    emulated = float8.is_emulated(torch.device(DEVICE))
    assert ("_scaled_mm" not in operators) == any("emulated" in n for n in notes) == emulated
    assert 0.005 < distance(found, trained(length)[0]) < 0.2


@pytest.mark.parametrize("kernel", ["flash", "math"] if REHEARSAL else [*OPERATORS, "math"])
@pytest.mark.parametrize("compile", ["none", pytest.param("inductor", marks=cuda_only)])
def test_only_the_named_attention_kernel_runs(kernel, compile):
    if not REHEARSAL and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("the fused kernels take bf16 only from compute capability 8.0")
    keys = {"precision": "mixed-bf16", "recompute": True, "compile": compile}
    _, operators, notes = trained(attention_kernel=kernel, **keys)
    assert {name for name, part in OPERATORS.items() if part in operators} == {kernel} - {"math"}
    assert not notes


@cuda_only
def test_flash_refuses_fp32_with_torchs_reason():
    with pytest.raises(Unsupported, match=r"float32 inputs.*torch says"):
        trained(attention_kernel="flash")


def test_selective_recomputation_repeats_the_masks_after_attentions_dropout():
    found, _, _ = trained(dropout=0.3, recompute=True, recompute_policy="selective")
    assert distance(found, trained(dropout=0.3)[0]) < 1e-4


def test_check_passes_each_precision_with_a_forced_kernel(cli):
    case = ("check", "hf_GPT2", "--size", "tiny", *ON, "--attention-kernel", "math")
    results = cli.results(*case, "--precision", "mixed-bf16,fp8,fp8-rowwise", "--batch", 16)
    assert [each["status"] for each in results] == ["ok"] * 3

"""`attention_kernel` selects the kernel, or says why it cannot."""

import pytest
import torch
from precision_models import Calls, after_steps, attends, mlp, regression
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.profiler import profile

import steplab
from steplab.core.errors import Unsupported

COMPILERS = ["none", pytest.param("aot_eager", marks=pytest.mark.slow)]


@pytest.mark.parametrize("compile", COMPILERS)
def test_only_the_named_kernel_runs(compile):
    for kernel in ("flash", "math"):
        workload = attends()
        trainer, _ = after_steps(workload, attention_kernel=kernel, recompute=True, compile=compile)
        with profile() as profiler:
            trainer.step(workload.batch(4))
        assert any("flash" in each.name for each in profiler.events()) == (kernel == "flash")
        assert not trainer.report.notes
        assert torch.backends.cuda.flash_sdp_enabled() and torch.backends.cuda.math_sdp_enabled()


@pytest.mark.parametrize("compile", COMPILERS)
def test_inputs_that_the_kernel_cannot_take_are_refused(compile):
    with pytest.raises(Unsupported, match=r"flash .* dropout 0\.1 .*torch says.*non-zero dropout"):
        after_steps(attends(dropout=0.1), attention_kernel="flash", compile=compile)


def test_a_kernel_that_the_device_lacks_is_refused_by_the_keys_alone():
    setup = steplab.Setup.read({"attention_kernel": "cudnn"})
    with pytest.raises(Unsupported, match="only on CUDA"):
        setup.resolve(usual_batch=1, device="cpu", cores=1)


def test_a_model_that_chooses_another_kernel_is_refused():
    def function(layer, x):
        with sdpa_kernel(SDPBackend.MATH):
            return attends().model().function(layer, x)

    with pytest.raises(Unsupported, match=r"chooses its attention kernel itself \(math\)"):
        after_steps(regression(lambda: Calls(function), length=8), attention_kernel="flash")


def test_only_a_model_without_attention_gets_a_note():
    [note] = after_steps(regression(mlp), attention_kernel="flash")[0].report.notes
    assert "has no effect" in note
    encoder = regression(lambda: nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), length=8)
    assert not after_steps(encoder, attention_kernel="flash", mode="infer")[0].report.notes

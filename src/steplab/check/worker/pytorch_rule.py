"""How PyTorch's dynamo benchmarks compare one tensor, for `--rule pytorch`.

This follows `torch._dynamo.utils.same`, which is private and so may change in any release.
"""

import torch
from torch import Tensor, nn

from steplab.check.worker.distances import flat
from steplab.check.worker.inputs import CheckInputs
from steplab.check.worker.steps import StepStart
from steplab.run.policy.pytorch_tolerance import PytorchTolerance


def passes(
    value: Tensor | None, eager: Tensor | None, expected: Tensor | None, rule: PytorchTolerance
) -> bool:
    """A missing tensor counts as zeros, as it does in those benchmarks."""
    like = next(tensor for tensor in (eager, value, expected) if tensor is not None)
    value, eager, expected = (
        torch.zeros_like(like) if t is None else t for t in (value, eager, expected)
    )
    if value.shape != eager.shape:
        return False
    if value.dtype == torch.bool:
        union = (value | eager).sum().item()
        return not union or (value & eager).sum().item() / union >= (rule.iou or 1.0)
    ours, theirs = flat(value), flat(eager)
    if torch.allclose(ours, theirs, rtol=rule.value, atol=rule.value, equal_nan=True):
        return True
    if rule.cosine:
        return torch.cosine_similarity(ours, theirs, dim=0, eps=1e-6).item() >= 0.99
    if expected.shape != value.shape or not value.is_floating_point():
        return False
    exact = flat(expected)
    return _rms(ours - exact) <= _multiplier(value, rule) * _rms(theirs - exact) + rule.value / 10


def use_deterministic_kernels(inputs: CheckInputs, model: nn.Module) -> None:
    """The rule needs two eager runs to agree bit for bit. `warn_only` would let fused attention
    keep its atomic sums, so it is used only if the model cannot run otherwise."""
    start = StepStart(dict(model.named_parameters()), dict(model.named_buffers()))
    loop = inputs.plain_loop(inputs.setup.precision)
    torch.use_deterministic_algorithms(True)
    try:
        loop.run(start, [inputs.data[0][0][:1]])
    except RuntimeError as error:
        if "deterministic" not in str(error):
            raise
        torch.use_deterministic_algorithms(True, warn_only=True)


def _multiplier(tensor: Tensor, rule: PytorchTolerance) -> float:
    if rule.larger_multiplier and tensor.numel() <= 500:
        return 10 if tensor.numel() <= 10 else 8
    pointwise_kernel = tensor.ndim == 4 and tensor.shape[-2:] == (1, 1)
    lenient = tensor.element_size() == 2 or tensor.numel() < 1000 or pointwise_kernel
    return 3 if lenient or rule.value >= 0.02 else 2


def _rms(values: Tensor) -> float:
    return values.square().mean().sqrt().item()

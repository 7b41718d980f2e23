"""The private torch API that `torchbench:` workloads use."""

from torch.utils._python_dispatch import _get_current_dispatch_mode_stack


def is_recorded() -> bool:
    """Whether a prediction is being recorded, in which tensors have no values."""
    modes = _get_current_dispatch_mode_stack()
    return any(getattr(mode, "fakes_values", False) for mode in modes)

"""The settings of PyTorch's own accuracy rule for one case, for `check --rule pytorch`."""

import msgspec


class PytorchTolerance(msgspec.Struct, frozen=True):
    value: float = 1e-4
    cosine: bool = False
    larger_multiplier: bool = False
    non_deterministic: bool = False
    """PyTorch passes such a model whatever happens; here a difference is inconclusive."""
    runs: int = 1
    """The majority of this many runs decides."""
    iou: float | None = None
    """The intersection over union that boolean outputs must reach. None if they must be equal."""
    eval_mode: bool = False

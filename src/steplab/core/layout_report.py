"""What the Trainer decided about a setup once it had seen the model."""

import msgspec


class LayoutReport(msgspec.Struct, kw_only=True):
    tp_plan: dict[str, str] = {}
    """The style of each module pattern, in the form that `Workload.tp_plan` takes."""
    tp_plan_source: str | None = None
    """`workload`, `model` or `graph`."""
    sequence_parallel: bool = False
    loss_parallel: bool = False
    notes: list[str] = []
    """What stayed replicated, was emulated or runs more slowly than the setup suggests, and why."""

"""What the Trainer decided about a setup once it had seen the model."""

import msgspec

_SOURCES = {
    "workload": "the workload's plan",
    "model": "the model's own plan",
    "graph": "a plan worked out from the model's graph",
}


class LayoutReport(msgspec.Struct, kw_only=True):
    tp_plan: dict[str, str] = {}
    """The style of each module pattern, in the form that `Workload.tp_plan` takes."""
    tp_plan_source: str | None = None
    """`workload`, `model` or `graph`."""
    sequence_parallel: bool = False
    loss_parallel: bool = False
    notes: list[str] = []
    """What stayed replicated, was emulated or runs more slowly than the setup suggests, and why."""

    def tp_heading(self) -> str:
        extras = ["sequence parallelism"] * self.sequence_parallel
        extras += ["the loss on split logits"] * self.loss_parallel
        ending = f", with {' and '.join(extras)}" if extras else ""
        return f"Tensor parallelism follows {_SOURCES[self.tp_plan_source or 'graph']}{ending}."

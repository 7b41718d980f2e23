"""Context parallelism: each sample's positions are split over `cp` ranks. See `positions/`."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Any

from steplab.train.compiler import Loss
from steplab.train.parallel.layout import Layout, LayoutInputs
from steplab.train.parallel.positions import functions
from steplab.train.parallel.positions.entries import (
    EntryHooks,
    find_experts,
    on_local_tokens,
    split_batch,
)
from steplab.train.parallel.positions.messages import SplitMessages
from steplab.train.parallel.positions.ranks import ContextRanks
from steplab.train.parallel.positions.trial import plan_context
from steplab.train.pipeline.graph import CapturedGraph


class ContextParallel(Layout):
    def __init__(self, inputs: LayoutInputs) -> None:
        self._inputs, self._model = inputs, inputs.rank_tensors.model
        group = inputs.rank_tensors.mesh.group("cp")
        self._ranks = ContextRanks(inputs.setup.cp, self._model, group, inputs.report.notes)
        functions.route_autograd_functions()
        self._plan = plan_context(inputs)
        self._entries, self._experts = self._plan.entries, find_experts(self._model)
        self._hooks = EntryHooks(self._entries, self._ranks)

    def uncut_modules(self) -> set[str]:
        return self._hooks.modules | self._experts.keys()

    def apply(self) -> None:
        self._hooks.register()
        for experts in self._experts.values():
            experts.forward = on_local_tokens(experts.forward)
        self._inputs.report.notes.extend(self._notes())

    def wrap_loss(self, loss: Loss) -> Loss:
        def on_split_positions(model: Any, batch: Any) -> Any:
            return loss(model, split_batch(batch, self._entries, self._ranks))

        return on_split_positions

    def stage_messages(self, graph: CapturedGraph) -> SplitMessages:
        return SplitMessages(graph, self._entries, self._ranks)

    def stepping(self) -> AbstractContextManager[None]:
        return self._hooks.active()

    def paused(self) -> AbstractContextManager[None]:
        return self._hooks.active(False)

    def _notes(self) -> Iterator[str]:
        cp, tp = self._ranks.size, self._inputs.setup.tp
        own = {heads // tp if heads % tp == 0 else heads for heads in self._plan.heads}
        if uneven := sorted(heads for heads in own if heads % cp):
            yield (
                f"cp {cp} does not divide a rank's {uneven[0]} attention heads, so every rank "
                "gathers all keys and values, which takes more memory and rules out flash attention"
            )
        if self._plan.whole_calls:
            yield (
                f"every rank computes {self._plan.whole_calls} of the attention calls in full, "
                "because their queries do not come from the positions that cp splits"
            )
        if self._inputs.setup.dynamic:
            yield "with cp, each shape is compiled by itself, whatever `dynamic` says"

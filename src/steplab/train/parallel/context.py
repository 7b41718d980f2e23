"""Context parallelism: each sample's positions are split over `cp` ranks. See `positions/`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


from steplab.train.batches import map_tensors
from steplab.train.compiler import Loss
from steplab.train.parallel.layout import Layout, LayoutInputs
from steplab.train.parallel.positions import functions, torch_private
from steplab.train.parallel.positions.entries import (
    find_experts,
    hook_entries,
    on_local_tokens,
    split_batch,
)
from steplab.train.parallel.positions.ranks import ContextRanks
from steplab.train.parallel.positions.split_tensor import whole_of
from steplab.train.parallel.positions.trial import plan_context


class ContextParallel(Layout):
    def __init__(self, inputs: LayoutInputs) -> None:
        self._inputs, self._model = inputs, inputs.rank_tensors.model
        group = inputs.rank_tensors.mesh.group("cp")
        self._ranks = ContextRanks(inputs.setup.cp, self._model, group)
        torch_private.route_autograd_functions(functions.apply)
        self._plan = plan_context(inputs)
        self._entries, self._experts = self._plan.entries, find_experts(self._model)
        self._hooks: ExitStack | None = None

    def uncut_modules(self) -> set[str]:
        hooked = {entry.source for entry in self._entries if isinstance(entry.source, str)}
        return hooked | self._experts.keys()

    def apply(self) -> None:
        self._hooks = hook_entries(self._entries, self._ranks)
        for experts in self._experts.values():
            experts.forward = on_local_tokens(experts.forward)
        self._inputs.report.notes.extend(self._notes())

    def wrap_loss(self, loss: Loss) -> Loss:
        def on_split_positions(model: Any, batch: Any) -> Any:
            result = loss(model, split_batch(batch, self._entries, self._ranks))
            return map_tensors(whole_of, result)

        return on_split_positions

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self._hooks is None:
            yield
            return
        self._hooks.close()
        try:
            yield
        finally:
            self._hooks = hook_entries(self._entries, self._ranks)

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

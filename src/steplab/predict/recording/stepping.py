"""A Trainer whose steps are taken down on a tape."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn
from torch.nn.modules import module as modules

from steplab.core.setup import Setup
from steplab.core.workload import Workload
from steplab.predict.recording.autocast import Autocast
from steplab.predict.recording.structure import ModuleCall, RecordedPass
from steplab.predict.recording.tape import OperatorTape, TapeEntry
from steplab.train import torch_private
from steplab.train.pipeline.torch_private import backward_steps
from steplab.train.replicas import ModelWithLoss, Replicas
from steplab.train.trainer import Trainer


class TapedTrainer(Trainer):
    """One replica that reduces no gradients, so that a recording serves any number of them."""

    def __init__(
        self, workload: Workload, setup: Setup, tape: OperatorTape, autocast: Autocast
    ) -> None:
        self._tape, self._autocast = tape, autocast
        super().__init__(workload, setup)

    def _replicate(self, objective: ModelWithLoss, local: list[nn.Parameter]) -> Replicas:
        self.replica_of = _Taped(objective, local, self._tape, self._autocast)
        return self.replica_of

    def taped_step(
        self, batch: Any, micro_batches: int
    ) -> tuple[RecordedPass, list[TapeEntry], int]:
        """The last micro-batch, the update, and the bytes alive before the first micro-batch."""
        replica = self.replica_of
        replica.before = None
        try:
            with replica.watching():
                self.step(micro_batches=[batch] * micro_batches)
        finally:
            self._tape.begin(None)
        assert replica.before is not None
        return replica.taken, self._without_verdict(self._tape.entries), replica.before

    def corrected_update(self) -> list[TapeEntry] | None:
        """The update after several micro-batches of a `(sum, count)` loss, which has a factor for
        the gradients. None where that changes nothing."""
        if not self._update or self._average.usual_count is None:
            return None
        correction = torch.ones(())
        self._tape.entries = []
        self._tape.begin("optimizer")
        try:
            self._update.apply(correction)
        finally:
            self._tape.begin(None)
        return self._without_verdict(self._tape.entries)

    def _without_verdict(self, entries: list[TapeEntry]) -> list[TapeEntry]:
        """On a GPU a fused optimizer reads the overflow flag itself, and the host does so only
        for a schedule."""
        if not (self._tape.on_gpu and self.optimizer) or self.workload.lr_schedule:
            return entries
        fused = torch_private.skips_on_device(self.optimizer)
        return [e for e in entries if not (fused and self._tape.operators[e.operator].waits)]

    def state_of(self, parameter: nn.Parameter) -> list[Tensor]:
        """The optimizer's tensors for a parameter, and its master."""
        if not (self._update and self.optimizer):
            return []
        stepped = self._update.stepped(parameter)
        state = self.optimizer.state.get(stepped, {}).values()
        return [t for t in (stepped, *state) if isinstance(t, Tensor) and t is not parameter]


class _Taped(Replicas):
    def __init__(
        self,
        objective: ModelWithLoss,
        local: list[nn.Parameter],
        tape: OperatorTape,
        autocast: Autocast,
    ) -> None:
        super().__init__(objective)
        self.local, self.sharded = frozenset(local), bool(local)
        self._tape, self._autocast = tape, autocast
        self.numbers = {module: i for i, module in enumerate(objective.model.modules())}
        self._modules = list(self.numbers)
        self.taken = RecordedPass([])
        self.before: int | None = None
        self._open: list[ModuleCall] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        hooks = [
            modules.register_module_forward_pre_hook(self._enter),
            modules.register_module_forward_hook(self._leave, always_call=True),
        ]
        for index, parameter in enumerate(self.objective.model.parameters()):
            if parameter.requires_grad:
                hooks += [parameter.register_post_accumulate_grad_hook(partial(self._ready, index))]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()

    def _enter(self, module: nn.Module, _: Any) -> None:
        if self._tape.phase == "forward" and self.numbers.get(module):
            self._open.append(ModuleCall(self.numbers[module], len(self._tape.entries)))
            self.taken.visits.append(self._open[-1])
            self._move_to(self.numbers[module])

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._tape.phase == "forward" and self.numbers.get(module):
            self._open.pop().stop = len(self._tape.entries)
            self._move_to(self._open[-1].module if self._open else 0)

    def _move_to(self, number: int) -> None:
        self._tape.module, self._tape.tally.attention.layer = number, self._modules[number]

    def _ready(self, index: int, _: Tensor) -> None:
        self.taken.ready[index] = len(self._tape.entries) - 1

    @contextmanager
    def micro_batch(self, closing: bool) -> Iterator[None]:
        tape = self._tape
        if self.before is None:
            self.before = tape.memory.live
        tape.entries, tape.tally = [], tape.new_tally()
        self.taken = RecordedPass(tape.entries)
        tape.begin("forward")
        yield
        tape.begin(None)
        self._sum_in_place()

    def forward(self, batch: Any) -> Any:
        try:
            return super().forward(batch)
        finally:
            self._autocast.forget()

    def backward(self, loss: Tensor, closing: bool) -> None:
        made = (block for entry in self._tape.entries for block in entry.writes)
        self.taken.kept = {block for block in made if not block.freed}
        for node in backward_steps([loss]):
            node.register_hook(self._tape.finish_node)
        self._tape.begin("backward")
        super().backward(loss, closing)

    def finish(self, totals: list[Tensor]) -> list[Tensor]:
        self._tape.entries = []
        self._tape.begin("optimizer")
        return totals

    def _sum_in_place(self) -> None:
        """Autograd adds to a gradient that nothing else holds in place, unless a mode watches."""
        operators = self._tape.operators
        in_place: dict[int, int] = {}
        for entry in self.taken.entries:
            if entry.sums and entry.freed_first:
                if entry.operator not in in_place:
                    in_place[entry.operator] = len(operators)
                    operators.append(replace(operators[entry.operator], name="aten.add_.Tensor"))
                entry.operator = in_place[entry.operator]
                entry.peak, entry.allocated = entry.peak - entry.allocated, 0

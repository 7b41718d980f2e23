"""A Trainer that logs the operators of its steps, so that the recorded step is the real one."""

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
from steplab.predict.recording.operator_log import OperatorLog, OperatorLogEntry
from steplab.predict.recording.structure import ModuleCall, RecordedPass
from steplab.train import torch_private
from steplab.train.parallel.replicas import ModelWithLoss, Replicas
from steplab.train.pipeline.torch_private import autograd_nodes
from steplab.train.trainer import Trainer


class RecordingTrainer(Trainer):
    """One replica that reduces no gradients, so that a recording serves any number of them."""

    def __init__(
        self, workload: Workload, setup: Setup, log: OperatorLog, autocast: Autocast
    ) -> None:
        self._log, self._autocast = log, autocast
        super().__init__(workload, setup)

    def _replicate(self, objective: ModelWithLoss, local: list[nn.Parameter]) -> Replicas:
        self.replica_of = _RecordingReplica(objective, local, self._log, self._autocast)
        return self.replica_of

    def record_step(
        self, batch: Any, micro_batches: int
    ) -> tuple[RecordedPass, list[OperatorLogEntry], int]:
        """Runs a step. Returns its last micro-batch, its update, and the live bytes before it."""
        replica = self.replica_of
        replica.before = None
        try:
            with replica.hooks_installed():
                self.step(micro_batches=[batch] * micro_batches)
        finally:
            self._log.begin(None)
        assert replica.before is not None
        return replica.recorded, self._without_overflow_read(self._log.entries), replica.before

    def corrected_update(self) -> list[OperatorLogEntry] | None:
        """The update after several micro-batches of a `(sum, count)` loss, which also scales the
        gradients. None for any other loss."""
        if not self._update or self._average.usual_count is None:
            return None
        correction = torch.ones(())
        self._log.entries = []
        self._log.begin("optimizer")
        try:
            self._update.apply(correction)
        finally:
            self._log.begin(None)
        return self._without_overflow_read(self._log.entries)

    def _without_overflow_read(self, entries: list[OperatorLogEntry]) -> list[OperatorLogEntry]:
        """Drops the host's read of the overflow flag where a GPU would not make it. A fused
        optimizer reads the flag on the device, and the host then needs it only for an
        `lr_schedule`."""
        if not (self._log.on_gpu and self.optimizer) or self.workload.lr_schedule:
            return entries
        fused = all(map(torch_private.skips_on_device, self.optimizers))
        return [e for e in entries if not (fused and self._log.operators[e.operator].waits)]

    def state_of(self, parameter: nn.Parameter) -> list[Tensor]:
        """The optimizers' state for a parameter, and its master weight."""
        if not (self._update and self.optimizer):
            return []
        stepped = self._update.stepped(parameter)
        state = [t for each in self.optimizers for t in each.state.get(stepped, {}).values()]
        return [t for t in (stepped, *state) if isinstance(t, Tensor) and t is not parameter]


class _RecordingReplica(Replicas):
    def __init__(
        self,
        objective: ModelWithLoss,
        local: list[nn.Parameter],
        log: OperatorLog,
        autocast: Autocast,
    ) -> None:
        super().__init__(objective)
        self.local, self.sharded = frozenset(local), bool(local)
        self._log, self._autocast = log, autocast
        self.numbers = {module: i for i, module in enumerate(objective.model.modules())}
        self._modules = list(self.numbers)
        self.recorded = RecordedPass([])
        self.before: int | None = None
        self._open: list[ModuleCall] = []

    @contextmanager
    def hooks_installed(self) -> Iterator[None]:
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
        if self._log.phase == "forward" and self.numbers.get(module):
            self._open.append(ModuleCall(self.numbers[module], len(self._log.entries)))
            self.recorded.module_calls.append(self._open[-1])
            self._move_to(self.numbers[module])

    def _leave(self, module: nn.Module, *_: Any) -> None:
        if self._log.phase == "forward" and self.numbers.get(module):
            self._open.pop().stop = len(self._log.entries)
            self._move_to(self._open[-1].module if self._open else 0)

    def _move_to(self, number: int) -> None:
        self._log.module, self._log.tally.attention.layer = number, self._modules[number]

    def _ready(self, index: int, _: Tensor) -> None:
        self.recorded.ready[index] = len(self._log.entries) - 1

    @contextmanager
    def micro_batch(self, closing: bool) -> Iterator[None]:
        log = self._log
        if self.before is None:
            self.before = log.memory.live
        log.entries, log.tally = [], log.new_tally()
        self.recorded = RecordedPass(log.entries)
        log.begin("forward")
        yield
        log.begin(None)
        self._sum_in_place()

    def forward(self, batch: Any) -> Any:
        try:
            return super().forward(batch)
        finally:
            self._autocast.clear_cache()

    def backward(self, loss: Tensor, closing: bool) -> None:
        made = (storage for entry in self._log.entries for storage in entry.writes)
        self.recorded.kept = {storage for storage in made if not storage.freed}
        for node in autograd_nodes([loss]):
            node.register_hook(self._log.finish_node)
        self._log.begin("backward")
        super().backward(loss, closing)

    def finish(self, totals: list[Tensor]) -> list[Tensor]:
        self._log.entries = []
        self._log.begin("optimizer")
        return totals

    def _sum_in_place(self) -> None:
        """Marks sums of gradients as in place. Autograd adds in place to a gradient that nothing
        else refers to, but not while a dispatch mode is active, as it is here."""
        operators = self._log.operators
        in_place: dict[int, int] = {}
        for entry in self.recorded.entries:
            if entry.sums and entry.freed_first:
                if entry.operator not in in_place:
                    in_place[entry.operator] = len(operators)
                    operators.append(replace(operators[entry.operator], name="aten.add_.Tensor"))
                entry.operator = in_place[entry.operator]
                entry.peak, entry.allocated = entry.peak - entry.allocated, 0

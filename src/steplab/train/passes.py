"""The forward and backward passes of a step, without a pipeline."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from torch import Tensor

from steplab.train.parallel.layout import Layout
from steplab.train.parallel.mesh import Mesh
from steplab.train.parallel.replicas import ForwardPass, Replicas
from steplab.train.parallel.same_data import SameData
from steplab.train.phases import phase
from steplab.train.precision import Precision

PrepareLoss = Callable[[Any], Tensor | None]
"""Takes the result of the workload's loss, and returns the tensor to differentiate, if any."""


class Passes(Protocol):
    """Runs a replica's micro-batches, either one after another or through a pipeline."""

    def run(self, micro_batches: Sequence[Any], prepare_loss: PrepareLoss, step: int) -> None:
        """Accumulates the gradients, and leaves every rank knowing its replica's losses."""

    def finish(self) -> None:
        """Completes the gradients, once the replicas have averaged them."""


class SequentialPasses:
    """Plain gradient accumulation."""

    def __init__(
        self,
        replicas: Replicas,
        layouts: Layout,
        precision: Precision,
        place: Callable[[Any], Any],
        mesh: Mesh,
    ) -> None:
        self._same_data = SameData(mesh)
        self._forward: ForwardPass = replicas.forward
        if not replicas.refuses_other_paths:
            self._forward = layouts.around_forward(self._forward)
        self._replicas, self._precision, self._place = replicas, precision, place

    def run(self, micro_batches: Sequence[Any], prepare_loss: PrepareLoss, step: int) -> None:
        count = len(micro_batches)
        for index in range(count):
            self._pass(self._placed(micro_batches[index]), prepare_loss, closing=index == count - 1)

    def _placed(self, micro_batch: Any) -> Any:
        with phase("data"):
            self._same_data.require([micro_batch])
            return self._place(micro_batch)

    def _pass(self, micro_batch: Any, prepare_loss: PrepareLoss, closing: bool) -> None:
        with self._replicas.micro_batch(closing):
            with phase("forward"), self._precision.autocast():
                result = self._forward(micro_batch)
            if (loss := prepare_loss(result)) is not None:
                with phase("backward"):
                    self._replicas.backward(loss, closing)

    def finish(self) -> None:
        pass

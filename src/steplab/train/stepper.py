"""The optimizer and its learning-rate schedule."""

from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager

from torch import Tensor, nn

from steplab.spec.errors import Unsupported
from steplab.spec.workload import Workload
from steplab.train import shards, torch_private
from steplab.train.optimizers import build_optimizer, keep_only


class Stepper:
    """Every rank builds the whole model's optimizer, and then drops what it does not hold. A
    workload that groups parameters by their position thus gets the same groups under any split."""

    def __init__(
        self,
        workload: Workload,
        name: str | None,
        stepped: Mapping[str, nn.Parameter],
        held: Set[str],
    ) -> None:
        self.optimizer = build_optimizer(workload, name, list(stepped.values()))
        self.tensors = {name: tensor for name, tensor in stepped.items() if name in held}
        """What this rank steps: parameters or their masters, by the parameter's name."""
        names: dict[Tensor, str] = {tensor: name for name, tensor in stepped.items()}
        self.groups = [
            [names[tensor] for tensor in group["params"] if tensor in names]
            for group in self.optimizer.param_groups
        ]
        """The names in each parameter group, on all ranks together."""
        if len(held) < len(stepped):
            keep_only(self.optimizer, set(self.tensors.values()))
        self.active = any(group["params"] for group in self.optimizer.param_groups)
        self.schedule = workload.lr_schedule(self.optimizer) if workload.lr_schedule else None
        self._sharded = any(map(shards.is_sharded, self.tensors.values()))

    def step(self, overflow: Tensor | None) -> None:
        """Steps both, unless the gradients overflowed."""
        optimizer = self.optimizer
        if not self.active:
            return
        with self._on_shards():
            if overflow is None:
                optimizer.step()
            elif overflow.is_cuda and torch_private.skips_on_device(optimizer):
                vars(optimizer).update(grad_scale=None, found_inf=overflow)
                optimizer.step()
                del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
                if self.schedule and overflow.item():  # only a schedule needs the verdict here
                    return
            elif overflow.item():
                return
            else:
                optimizer.step()
        if self.schedule:
            self.schedule.step()

    @contextmanager
    def _on_shards(self) -> Iterator[None]:
        try:
            with shards.beside_plain_tensors(self._sharded):
                yield
        except RuntimeError as error:
            words = ("DTensor", "harding", "placement")
            if self._sharded and any(word in str(error) for word in words):
                raise Unsupported(
                    f"{type(self.optimizer).__name__} cannot step sharded weights; "
                    "try another optimizer, or shard none"
                ) from error
            raise

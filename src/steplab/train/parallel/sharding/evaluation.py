"""Lets a script call a sharded model between steps, to evaluate it.

FSDP's root goes around the loss, so a call of the model alone would compute with shards.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from functools import partial, wraps
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.hooks import RemovableHandle

from steplab.core.errors import Unsupported
from steplab.train.parallel.mesh import Mesh
from steplab.train.parallel.sharding.base import ShardedReplicas

PATIENCE = timedelta(minutes=5)
_ADVICE = "or load trainer.state_dict() into a new model"


class Evaluation:
    """`numerics` gives the context in which the model takes the weights that FSDP gathers."""

    def __init__(
        self,
        replicas: ShardedReplicas,
        mesh: Mesh,
        numerics: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self._replicas, self._numerics = replicas, numerics
        self._model, self._parts = replicas.objective.model, replicas.gathered_parts()
        self._host_group = mesh.across("gloo")
        self._hooks: list[RemovableHandle] = []
        self._enabled = False
        self._own_forward: Any = None
        self._wrapper: Any = None

    def enable(self) -> None:
        self._enabled = True
        self._hooks = [m.register_forward_pre_hook(_refuse, prepend=True) for m in self._parts]
        self._own_forward, forward = vars(self._model).get("forward"), self._model.forward
        self._wrapper = wraps(forward)(partial(self._call, forward))
        vars(self._model)["forward"] = self._wrapper

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """The context in which the Trainer itself may use the model."""
        if not self._enabled:
            yield
            return
        self._enabled = False
        for hook in self._hooks:
            hook.remove()
        if vars(self._model).get("forward") is self._wrapper:  # unless a script has replaced it
            del self._model.forward
            vars(self._model).update({"forward": self._own_forward} if self._own_forward else {})
        try:
            yield
        finally:
            self.enable()

    def _call(self, forward: Callable[..., Any], /, *args: Any, **keys: Any) -> Any:
        if not self._enabled:
            return forward(*args, **keys)
        if torch.is_grad_enabled():
            raise Unsupported(
                "under FSDP, only trainer.step can compute gradients; call trainer.model under "
                f"torch.no_grad() on every rank, {_ADVICE}"
            )
        # FSDP keeps the tensors that it gathers into, and a step could not use inference tensors.
        with self.disabled(), torch.inference_mode(False), torch.no_grad(), self._numerics():
            self._wait_for_peers()
            return self._replicas.evaluate(partial(forward, *args, **keys))

    def _wait_for_peers(self) -> None:
        """A rank that evaluates alone would mix up its collectives with the others' next step."""
        arrived = torch.ones((), device="cpu")
        try:
            dist.all_reduce(arrived, group=self._host_group, async_op=True).wait(PATIENCE)
        except RuntimeError as error:
            raise Unsupported(
                "under FSDP, trainer.model gathers its weights from all ranks, but the others did "
                f"not call it; call it equally often on every rank, {_ADVICE}"
            ) from error


def _refuse(module: nn.Module, *_: Any) -> NoReturn:
    raise Unsupported(
        f"under FSDP, this {type(module).__name__} has only a shard of its weights between steps; "
        f"call trainer.model as a whole under torch.no_grad() on every rank, {_ADVICE}"
    )

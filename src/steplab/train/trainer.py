"""The training step that every command checks, times or traces."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import asdict
from torch import Tensor, nn

from steplab.spec import machine
from steplab.spec.errors import InputError, Unsupported
from steplab.spec.setup import Setup
from steplab.spec.workload import Workload
from steplab.train import batches, compiler, group
from steplab.train.data_parallel import replicate
from steplab.train.losses import Average, read_loss
from steplab.train.model import build_model, place_model, seed_replica
from steplab.train.precision import Precision
from steplab.train.recompute import Recompute
from steplab.train.replicas import Objective
from steplab.train.update import Update


class Trainer:
    """Trains a workload as a setup says: `Trainer(workload, batch=2, accum=4).step(batch)`.

    Keywords are setup keys, and override `setup`. A workload given by name also takes `arg` and
    `size`. With several ranks, each builds a Trainer and makes the same calls.
    """

    def __init__(
        self, workload: Workload | str, setup: Setup | None = None, /, **keys: Any
    ) -> None:
        arg, size = keys.pop("arg", None), keys.pop("size", None)
        setup = _override(setup, keys)
        _refuse_unsupported(setup)
        group.require_ranks(setup.dp, setup.pp)
        os.environ.update(setup.env)
        self.workload = _load(workload, arg, size)
        self.setup = setup.resolve(
            usual_batch=self.workload.usual_batch,
            device=setup.device or group.default_device(),
            cores=machine.cores(),
        )
        assert self.setup.device and self.setup.threads and self.setup.batch and self.setup.accum
        self._batch, self._accum = self.setup.batch, self.setup.accum
        if setup.threads or setup.ranks > 1:
            torch.set_num_threads(self.setup.threads)
        self.device = group.join(self.setup.device)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self._build(self.workload, self.setup)

    def _build(self, workload: Workload, setup: Setup) -> None:
        self._trains = setup.mode != "infer"
        self._precision = Precision(setup.precision, self.device)
        self._placement = batches.Placement(self.device, self._precision.dtype, setup.channels_last)
        loss = compiler.compile_loss(workload.loss, setup)
        self._cuda_graphs = self.device.type == "cuda" and compiler.uses_cuda_graphs(setup)

        self.model = build_model(workload, setup.seed)
        peers = dist.group.WORLD if setup.dp > 1 else None
        shards = workload.parallelize(self.model, peers) if workload.parallelize and peers else None
        local = list(shards or ())
        place_model(self.model, self.device, self._precision.dtype, setup.channels_last)
        if not self._trains:
            self.model.eval()
        elif not self.model.training:  # else its builder may have frozen some layers on purpose
            self.model.train()
        self._recompute = Recompute(self.model) if setup.recompute and self._trains else None

        self._replicas = replicate(Objective(self.model, loss), setup, peers, local)
        self.replica = self._replicas.index
        self._average = Average(self._replicas, self._batch)
        self._scaler = self._update = None
        if self._trains:
            self._scaler = self._precision.scaler()
            self._update = Update(workload, setup, self.model, self._replicas, self._scaler)
        self.optimizer = self._update.optimizer if self._update else None
        seed_replica(setup.seed, self.replica)

    def step(self, batch: Any = None, *, micro_batches: Sequence[Any] | None = None) -> Tensor:
        """One step on this replica's `batch × accum` samples, or on any number of micro-batches.

        Returns the mean loss over all micro-batches and replicas. Each micro-batch is taken from
        the sequence once, just before it is used.
        """
        if (batch is None) == (micro_batches is None):
            raise InputError("step takes either a batch or micro_batches=[...]")
        if micro_batches is None:
            micro_batches = batches.split(batch, self._batch, self._accum)
        if not (count := len(micro_batches)):
            raise InputError("micro_batches is empty; a step needs at least one")
        with self._precision.flags(), torch.set_grad_enabled(self._trains):
            self._begin(count)
            for index in range(count):
                self._accumulate(self.place(micro_batches[index]), closing=index == count - 1)
            loss, correction = self._average.finish()
            if self._update:
                self._update.apply(correction)
        return loss

    def _begin(self, micro_batches: int) -> None:
        if self._update:
            self._update.clear_gradients()
        if self._cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        self._replicas.begin()
        self._average.begin(micro_batches)

    def _accumulate(self, micro_batch: Any, closing: bool) -> None:
        with self._replicas.micro_batch(closing):
            with self._precision.autocast():
                result = self._replicas.forward(micro_batch)
            loss, count = read_loss(result)
            if self._trains and count is None and not loss.requires_grad:
                raise InputError(
                    "the loss depends on no trainable parameter; was it detached? "
                    "For a batch with nothing to learn from, return (sum, count) with count 0"
                )
            self._average.add(loss, count)
            if self._trains:
                share = self._average.share(loss)
                scaled = share * self._scaler.scale if self._scaler else share
                self._replicas.backward(scaled, closing)

    def place(self, batch: Any) -> Any:
        """The batch on this rank's device, in the format that the model takes."""
        return self._placement(batch)

    def eager_pass(self, micro_batch: Any) -> Tensor:
        """One forward and (unless the mode is infer) backward pass of the model as it was written.

        Nothing is compiled, recomputed, reduced or stepped, and `p.grad` is left alone.
        """
        paused = self._recompute.paused() if self._recompute else nullcontext()
        trained = [p for p in self.parameters() if p.requires_grad]
        grads = [p.grad for p in trained]
        with self._precision.flags(), torch.set_grad_enabled(self._trains), paused:
            with self._precision.autocast():
                loss, _ = read_loss(self.workload.loss(self.model, self.place(micro_batch)))
            if loss.requires_grad:
                _set_gradients(trained, [None] * len(trained))
                loss.backward()
                _set_gradients(trained, grads)
        return loss.detach()

    @property
    def skipped_steps(self) -> int:
        """The steps whose scaled gradients overflowed. Reading it waits for the device."""
        return int(self._scaler.overflows.item()) if self._scaler else 0

    def parameters(self) -> Iterator[nn.Parameter]:
        """The parameters that this rank holds."""
        return self.model.parameters()

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """The parameters that this rank holds, under their original names."""
        return self.model.named_parameters()

    def named_buffers(self) -> Iterator[tuple[str, Tensor]]:
        """The buffers that this rank holds, under their original names."""
        return self.model.named_buffers()

    def named_gradients(self) -> Iterator[tuple[str, Tensor]]:
        """The last step's gradients as the optimizer saw them: in fp32 for fp16 weights."""
        for name, parameter in self.named_parameters():
            if self._update and parameter.grad is not None:
                yield name, self._update.gradient_of(parameter)

    def state_dict(self) -> dict[str, Any]:
        """CPU copies of the model's state. Call it on every rank; rank 0 gets the whole model."""
        return self._replicas.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads the whole model's state, which every rank passes."""
        self._replicas.load_state_dict(state)
        if self._update:
            self._update.reload_masters()
        if self.setup.freezing:  # the old weights are constants of the compiled code
            self._replicas.objective.loss = compiler.compile_loss(self.workload.loss, self.setup)


def _set_gradients(parameters: list[nn.Parameter], grads: Sequence[Tensor | None]) -> None:
    for parameter, grad in zip(parameters, grads, strict=True):
        parameter.grad = grad


def _override(setup: Setup | None, keys: dict[str, Any]) -> Setup:
    if setup is None:
        return Setup.read(keys)
    if not isinstance(setup, Setup):
        raise InputError(f"the second argument must be a Setup, not {type(setup).__name__}")
    keys = {key: value for key, value in keys.items() if value is not None}
    kept = {key: value for key, value in asdict(setup).items() if value is not None}
    # A resolved setup holds both accum and global_batch, and new keys may contradict one.
    if "global_batch" in keys:
        kept.pop("accum", None)
    elif "accum" in keys or "accum" in kept:
        kept.pop("global_batch", None)
    return Setup.read(kept | keys) if keys else setup.tidy()


def _refuse_unsupported(setup: Setup) -> None:
    if setup.pp > 1:
        raise Unsupported("pipelines (pp above 1) are not available; try dp")
    if setup.shard == "fsdp":
        raise Unsupported("shard fsdp is not available; try shard none, which is DDP")
    if setup.nodes > 1:
        raise Unsupported("several nodes are not available; try nodes 1")


def _load(workload: Workload | str, arg: Mapping[str, Any] | None, size: str | None) -> Workload:
    if isinstance(workload, str):
        from steplab.zoo.load import load

        return load(workload, dict(arg or {}), size or "full")
    if not isinstance(workload, Workload):
        raise InputError(f"expected a Workload or its name, not {type(workload).__name__}")
    if arg:
        raise InputError("arg applies to a workload given by name, not to a Workload object")
    return workload

"""Records one step of a workload in a setup, and returns it as a `Recording`."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from msgspec.structs import replace

from steplab.core import values
from steplab.core.errors import InputError, Unsupported
from steplab.core.setup import Setup
from steplab.core.workload import IGNORES_SIZE, Workload
from steplab.predict.limits import refuse_unmodelled
from steplab.predict.recorded_step import RecordedCall, Recording
from steplab.predict.recording import cuda, torch_private
from steplab.predict.recording.autocast import Autocast
from steplab.predict.recording.memory import KnownValues
from steplab.predict.recording.model_parts import ModelParts
from steplab.predict.recording.operator_log import OperatorLog, OperatorLogEntry
from steplab.predict.recording.source_lines import line_of
from steplab.predict.recording.structure import call_of
from steplab.predict.recording.trainer import RecordingTrainer
from steplab.train.batches import ignores_size, map_tensors, tensors_in
from steplab.train.model import seed_replica
from steplab.train.rng import rng_state_restored
from steplab.zoo.load import load

_LOADER = (
    "the workload's loader is not modelled: steplab assumes that each batch is already on the "
    "device"
)


def record(
    workload: Workload | str, target: str = "cuda", *, rank: int = 0, **keys: Any
) -> Recording:
    """Records one step as `target` (`cpu` or `cuda`) would run it. Keywords are those of
    `Trainer`."""
    arg, size = keys.pop("arg", None), keys.pop("size", "full")
    if isinstance(workload, str):
        workload = load(workload, without_weights(workload, arg or {}), size)
    setup = Setup.read(keys)
    return Recorder(workload, setup, target, rank).record(setup.batch)


def record_ranks(workload: Workload, setup: Setup, target: str) -> list[Recording]:
    """One recording for each rank of a workload that shards itself, else one for all."""
    ranks = range(ranks_that_differ(workload, setup))
    return record_each([Recorder(workload, setup, target, rank) for rank in ranks], setup.batch)


def record_each(recorders: list["Recorder"], batch: int | None) -> list[Recording]:
    """Records each rank. Ranks that hold no embedding table are alike, so they share a
    recording."""
    recordings, without_tables = [], None
    for recorder in recorders:
        recordings.append(recording := recorder.record(batch, without_tables=without_tables))
        if not any(parameter.local for parameter in recording.parameters):
            without_tables = recording
    return recordings


def ranks_that_differ(workload: Workload, setup: Setup) -> int:
    return setup.dp if workload.parallelize else 1


def without_weights(name: str, arg: Mapping[str, Any]) -> dict[str, Any]:
    """A workload's arguments without `pretrained`, which would load a checkpoint into memory."""
    hub = name.startswith("hf:")
    return {key: value for key, value in arg.items() if not (hub and key == "pretrained")}


def recorded_setup(workload: Workload, setup: Setup) -> Setup:
    """The setup reduced to the keys that change a recording, apart from `batch`."""
    refuse_unmodelled(setup)
    ranks = ranks_that_differ(workload, setup)
    if ranks > 1 and (setup.pp > 1 or setup.shard == "fsdp"):
        raise Unsupported(
            "this workload shards itself over the replicas (`parallelize`), which does not "
            "combine with a pipeline or FSDP; try --pp 1 and --shard none"
        )
    keys = ("precision", "recompute", "channels_last", "clip_norm", "mode", "optimizer", "seed")
    kept = {key: getattr(setup, key) for key in (*keys, "env")}
    return Setup(device="cpu", dp=ranks, sharder=setup.sharder if ranks > 1 else None, **kept)


class Recorder:
    """Builds the model once, without storage, and records it at any number of batch sizes."""

    def __init__(self, workload: Workload, setup: Setup, target: str, rank: int = 0) -> None:
        self._target = values.choice("cpu", "cuda")(target)
        self._workload, self._rank = workload, rank
        self._setup = setup = recorded_setup(workload, setup)
        if not 0 <= rank < setup.dp:
            raise InputError(
                f"cannot record rank {rank}: only ranks 0 to {setup.dp - 1} have a recording of "
                "their own"
            )
        tf32 = setup.precision == "tf32" and target == "cuda"
        self._log, self._autocast = OperatorLog(target, tf32), Autocast()
        self._trainer: RecordingTrainer | None = None
        self._trainer_setup = replace(setup, precision="fp32") if tf32 else setup

    def record(
        self, batch: int | None = None, *, without_tables: Recording | None = None
    ) -> Recording:
        """`batch` is the micro-batch size; the default is the workload's. `without_tables` is the
        recording of a rank that holds no embedding table. It is reused if this rank holds none."""
        # A sharded model is rebuilt, because its process group ends with each recording.
        trainer, self._trainer = self._trainer if self._setup.dp == 1 else None, None
        with self._recording_context():
            trainer = trainer or self._build()
            if without_tables and self._workload.has_sharders and not trainer.replica_of.local:
                return replace(without_tables, rank=self._rank)
            recording = self._record(trainer, batch or self._workload.usual_batch)
        self._trainer = trainer
        return recording

    @contextmanager
    def _recording_context(self) -> Iterator[None]:
        """Sets the process up for recording, and restores its state afterwards."""
        with ExitStack() as stack:
            stack.callback(_restore_environment, dict(os.environ))
            stack.enter_context(rng_state_restored())
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            if self._setup.dp > 1:
                stack.enter_context(torch_private.fake_process_group(self._rank, self._setup.dp))
            if self._target == "cuda":
                stack.enter_context(cuda.as_on_cuda(self._autocast))
            if gc.isenabled():  # else a collection would free tensors at a random call
                gc.disable()
                stack.callback(gc.enable)
            stack.enter_context(_as_unsupported())
            stack.enter_context(self._log.running())
            yield

    def _build(self) -> RecordingTrainer:
        trainer = RecordingTrainer(self._workload, self._trainer_setup, self._log, self._autocast)
        for storage in self._log.memory.records_of(trainer.model.parameters()):
            storage.values = KnownValues.UNKNOWN
        self._log.memory.records_of(trainer.model.buffers())
        for optimizer in trainer.optimizers if self._target == "cuda" else ():
            cuda.use_list_kernels(optimizer)
        return trainer

    def _record(self, trainer: RecordingTrainer, size: int) -> Recording:
        log, workload = self._log, self._workload
        log.reset()
        seed_replica(self._setup.seed, self._rank)
        batch = workload.batch(size)
        tokens = int(workload.tokens(batch)) if workload.tokens else None
        batch = trainer.place(
            map_tensors(_detached_copy, batch)
        )  # it may be a view of a whole data set
        batch_bytes = log.memory.bytes_of(tensors_in(batch))
        gc.collect(0)
        # The first step makes the optimizer's state, and whatever else the model keeps.
        later, _, before_later = trainer.record_step(batch, 2)
        gc.collect(0)
        first, update, before = trainer.record_step(batch, 1)
        resident = before - batch_bytes
        parts = ModelParts(trainer, log, first, later, tensors_in(batch))
        corrected = trainer.corrected_update()
        calls = parts.first.micro_batch(resident, parts.unit_numbers)
        notes = [guess + (f" (at {at})" if at else "") for guess, at in log.notes.items()]
        notes += log.tally.notes()
        notes += [IGNORES_SIZE] * ignores_size(workload.batch, size, batch)
        return Recording(
            target=self._target,
            precision=self._setup.precision,
            batch=size,
            tokens=tokens,
            operators=list(log.operators),
            modules=parts.names,
            first=calls,
            later=parts.later.micro_batch(before_later - batch_bytes, parts.unit_numbers),
            update=_calls(update, resident),
            accumulated_update=None if corrected is None else _calls(corrected, resident),
            parameters=parts.parameters,
            buffer_bytes=log.memory.bytes_of(trainer.model.buffers()),
            resident_bytes=resident,
            units=parts.units,
            segments=parts.first.segments(parts.given),
            model_flops=log.tally.total,
            rank=self._rank,
            ranks=self._setup.dp,
            shards_itself=workload.parallelize is not None,
            notes=notes + [_LOADER] * (workload.loader is not None),
        ).without_unused_operators()


def _restore_environment(saved: dict[str, str]) -> None:
    for name in os.environ.keys() - saved.keys():
        del os.environ[name]
    os.environ.update(saved)


def _detached_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def _calls(entries: list[OperatorLogEntry], resident: int) -> list[RecordedCall]:
    return [call_of(entry, resident) for entry in entries]


@contextmanager
def _as_unsupported() -> Iterator[None]:
    try:
        yield
    except (InputError, Unsupported, MemoryError):
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        place = f" (at {at})" if (at := line_of(error)) else ""
        raise Unsupported(
            f"the step cannot be recorded without running it: {cause}{place}; "
            "if `steplab bench` fails too, the fault is in the workload"
        ) from error

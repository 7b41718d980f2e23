"""One rank's part in a check. Every rank runs the setup; rank 0 alone then runs the reference."""

import dataclasses
import gc
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from msgspec.structs import replace

from steplab.check import findings
from steplab.check.measurements import Audit, CheckTrial, ModelFacts, TensorError, Variant
from steplab.check.result import Compilation
from steplab.check.worker import compilation, variants
from steplab.check.worker.autocast_cache import audit_autocast_cache
from steplab.check.worker.checked_setup import CheckedSetup, CheckedStep
from steplab.check.worker.custom_backward import audit_backward
from steplab.check.worker.distances import StepErrors
from steplab.check.worker.lost_updates import audit_updates
from steplab.check.worker.one_batch import audit_split
from steplab.check.worker.outputs import ModuleOutputs
from steplab.check.worker.plain_loop import PlainLoop, StepDefinition
from steplab.check.worker.reference import ReferenceRuns, jitters, until_ruined
from steplab.check.worker.steps import SeededMicroBatch, StepData, StepStart, evaluate
from steplab.check.worker.whole_batches import whole_batches
from steplab.core import machine
from steplab.core.case import Case
from steplab.core.controls import Controls
from steplab.core.errors import Unsupported
from steplab.core.pipeline_plan import PipelinePlan
from steplab.core.setup import Setup
from steplab.core.workload import Workload
from steplab.run.policy.pytorch_tolerance import PytorchTolerance
from steplab.run.worker.feeds import LoaderFeed
from steplab.run.worker.loading import claim_device, room_for_tensors, workload_of
from steplab.train import group, torch_private
from steplab.train.meters import meter_for
from steplab.train.model import build_model, seed_everything
from steplab.train.trainer import Trainer

_STEPS = 2  # the second shows gradients that were not cleared, and state that went stale
_MOST_MICRO_BATCHES = 8


class CheckWorker:
    def prepare(self, case: Case, pickled: bytes | None, controls: Controls) -> ModelFacts:
        repeatable = controls.rule == "pytorch" and case.setup.device == "cuda"
        if repeatable:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        claim_device(case, controls.memory_limit)
        self._room = room_for_tensors(case, controls.memory_limit)
        self._setup, self._second_shape = case.setup, controls.second_shape
        self._device = group.join(case.setup.device or "cpu")
        self._leads = not dist.is_initialized() or dist.get_rank() == 0
        self._workload = workload_of(case, pickled)
        if case.setup.compile != "none":
            torch_private.draw_as_eager_does()
        micro_batches = min(case.setup.accum or 1, max(_MOST_MICRO_BATCHES, 4 * case.setup.pp))
        steps = controls.steps or _STEPS
        self._data = self._make_data(steps, micro_batches)
        model = build_model(self._workload, case.setup.seed).train()
        weights = sum(weight.numel() for weight in model.parameters())
        reference = controls.reference or _affordable(weights, steps, controls, self._device)
        self._in_fp64 = reference == "fp64"
        self._compilation: Compilation | None = None
        self._peak_bytes: int | None = None
        self._plan: PipelinePlan | None = None
        self._memory_limit = controls.memory_limit
        if repeatable:
            self._choose_repeatable_kernels(model)
        return ModelFacts(
            reference="fp64" if self._in_fp64 else "fp32",
            micro_batches=micro_batches,
            has_batch_norm=bool(variants.batch_norms(model)),
        )

    def train(self, variant: Variant) -> None:
        """Runs the setup's steps, for `compare` and `audit`."""
        self._steps: list[CheckedStep] = []
        compiled: list[Compilation] = []
        with variants.surroundings(variant):
            candidate = self._candidate(self._varied(variant), variant)
            meter = meter_for(self._setup.device)
            meter.reset_peak()
            for data in self._data_for(variant):
                loss = candidate.advance(data)
                if self._peak_bytes is None:
                    copies = candidate.held_bytes if self._device.type == "cpu" else 0
                    self._peak_bytes = meter.peak_bytes() - copies
                compiled.append(compilation.compilation_so_far())
                self._steps.append(candidate.observe(loss))
                if self._setup.mode == "forward-backward":
                    candidate.wake_zero_weights()
        if self._compilation is None and self._setup.compile != "none":
            self._compilation = compiled[-1]
            if self._second_shape:
                recompiles = compiled[-1].graphs - compiled[-2].graphs
                self._compilation = replace(compiled[-2], recompiles=recompiles)
        del candidate
        gc.collect()

    def compare(
        self, variant: Variant, tolerance: PytorchTolerance | None, shake_results: bool = False
    ) -> CheckTrial | None:
        if not self._leads:
            return None
        with variants.surroundings(variant):
            workload, recipe = self._varied(variant), self._recipe(variant)
            reference = ReferenceRuns(
                workload, recipe, variant, self._in_fp64, tolerance, shake_results
            )
            return reference.judge(self._steps, self._data_for(variant), self._setup.optimizer)

    def audit(self, allowed: Sequence[str]) -> list[Audit]:
        """Tests the workload itself, at the steps of the last `train`."""
        if not self._leads:
            return []
        setup, steps = self._setup, until_ruined(self._steps)
        workload, recipe = self._varied(Variant()), self._recipe(Variant())
        audits = []
        if findings.STALE_CACHE not in allowed:
            audits.append(audit_autocast_cache(workload, recipe, steps, self._data))
        if setup.mode == "infer":
            return audits
        if findings.WRONG_BACKWARD not in allowed:
            audits.append(audit_backward(workload, recipe, steps, self._data))
        if findings.UPDATES_LOST not in allowed and setup.mode == "train":
            audits.append(audit_updates(workload, setup.optimizer, steps))
        parts = sum(map(len, self._data[0]))
        if findings.SPLIT_CHANGES_GRADIENT not in allowed and parts > 1:
            size = setup.batch or workload.usual_batch
            data = self._data[: len(self._data) - self._second_shape][:_STEPS]
            batches = whole_batches(self._workload, size, self._that_fit(parts), data)
            calm = self._varied(Variant(no_dropout=True))
            audits.append(audit_split(calm, recipe, steps[-1].start, batches, self._in_fp64))
        return audits

    def _that_fit(self, micro_batches: int) -> int:
        """How many micro-batches can run as one in fp64. The step's peak bounds one of them."""
        room = min(meter_for(self._device.type).free_bytes(), self._memory_limit or 2**63)
        return max(2, min(micro_batches, room // (4 * max(1, self._peak_bytes or 0))))

    def _choose_repeatable_kernels(self, model: torch.nn.Module) -> None:
        """PyTorch's rule wants two eager runs to agree to the last bit. With `warn_only`, fused
        attention keeps its atomic sums, so that is only for a model that cannot run without it."""
        start = StepStart(dict(model.named_parameters()), dict(model.named_buffers()))
        loop = PlainLoop(self._varied(Variant()), self._recipe(Variant()), self._setup.precision)
        torch.use_deterministic_algorithms(True)
        try:
            loop.run(start, [self._data[0][0][:1]])
        except RuntimeError as error:
            if "deterministic" not in str(error):
                raise
            torch.use_deterministic_algorithms(True, warn_only=True)

    def costs(self) -> tuple[Compilation | None, int | None, PipelinePlan | None]:
        """Of the first `train`: what the compiler did, this rank's peak memory, and the plan."""
        return self._compilation, self._peak_bytes, self._plan

    def captured(self) -> float | None:
        if not self._leads or self._setup.pp > 1:
            return None
        loop = PlainLoop(self._varied(Variant()), self._recipe(Variant()), "fp32")
        first = self._data[0][0][0]
        return compilation.captured_share(
            self._workload.loss, loop.model, lambda: loop.placed(first.begin(0))
        )

    def activations(self, variant: Variant) -> list[TensorError]:
        """Every module's output in one step, against plain eager's. Hooks change what a compiler
        fuses, so this is only for finding where a difference that was already seen begins."""
        self._steps = []
        with variants.surroundings(variant):
            workload, data = self._varied(variant), self._data_for(variant)[0]
            candidate = self._candidate(workload, variant)
            outputs = ModuleOutputs(candidate.trainer.model, wanted=True, of_all=True)
            step = candidate.observe(candidate.advance(data))
            if not self._leads:
                return []
            recipe = self._recipe(variant)
            loop = PlainLoop(workload, recipe, recipe.precision, watch_all=True)
            plain = loop.run(step.start, data)
            checked = dataclasses.replace(step.outcome, outputs=outputs.named())
            readings = StepErrors(1, plain, checked, plain)
            for jitter in jitters(self._setup.precision):
                readings.add_noise_run(loop.run(step.start, data, jitter))
        return [reading for reading in readings if reading.kind == "output"]

    def _candidate(self, workload: Workload, variant: Variant) -> CheckedSetup:
        setup = replace(self._setup, precision="fp32") if variant.fp64 else self._setup
        trainer = self._trainer(workload, setup)
        trainer.share_random_numbers()
        if variant.eval_mode and setup.mode != "infer":
            evaluate(trainer.model)
        return CheckedSetup(trainer, variant.reroll)

    def _trainer(self, workload: Workload, setup: Setup) -> Trainer:
        """A sharper look at a pipeline is at the same cuts, where its graph still has them."""
        if self._plan:
            with suppress(Unsupported):
                return Trainer(workload, setup.following(self._plan))
        trainer = Trainer(workload, setup, memory_limit=self._room)
        self._plan = self._plan or trainer.plan
        return trainer

    def _varied(self, variant: Variant) -> Workload:
        return variants.varied(self._workload, self._setup, variant, self._data[0][0][0].data)

    def _recipe(self, variant: Variant) -> StepDefinition:
        setup = self._setup
        return StepDefinition(
            device=self._device,
            mode=setup.mode,
            eval_mode=variant.eval_mode or setup.mode == "infer",
            clip_norm=setup.clip_norm,
            channels_last=setup.channels_last,
            precision="fp64" if variant.fp64 else setup.precision,
            reroll=variant.reroll,
        )

    def _data_for(self, variant: Variant) -> list[StepData]:
        if not variant.fp64:
            return self._data
        return [
            [
                [SeededMicroBatch(variants.doubled(m.data), m.key) for m in replica]
                for replica in step
            ]
            for step in self._data
        ]

    def _make_data(self, steps: int, micro_batches: int) -> list[StepData]:
        """Rank 0 makes it all, because a workload's batches need not follow from the seed."""
        setup, workload = self._setup, self._workload
        made: list[Any] = [None]
        if self._leads:
            seed_everything(setup.seed)
            size = setup.batch or workload.usual_batch
            loaded = workload.loader is not None and LoaderFeed(workload, size)
            makers = [loaded.next if loaded else lambda: workload.batch(size)] * steps
            makers += [lambda: workload.batch(size + 1)] * self._second_shape
            made[0] = [
                [
                    [
                        SeededMicroBatch(make(), (setup.seed, step, replica, i))
                        for i in range(micro_batches)
                    ]
                    for replica in range(setup.dp)
                ]
                for step, make in enumerate(makers)
            ]
        if dist.is_initialized():
            dist.broadcast_object_list(made)
        return made[0]


def _affordable(weights: int, steps: int, controls: Controls, device: torch.device) -> str:
    """Whether an fp64 reference fits, by the weights alone."""
    # Kept of each step: its weights and gradients. Then an optimizer in fp64 and one in fp32.
    on_host = 4 * weights * (2 * steps + 1 + 12)
    on_gpu = 24 * weights  # weights and gradients, in fp32 and in fp64
    room = min(meter_for(device.type).free_bytes(), controls.memory_limit or 2**63)
    needed = on_gpu if device.type == "cuda" else on_host
    return "fp64" if needed < 0.8 * room and on_host < 0.8 * machine.available_memory() else "fp32"

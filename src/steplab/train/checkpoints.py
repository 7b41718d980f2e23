"""Checkpoints: all that later steps depend on, in a form that any dp, pp and shard can load.

`torch.distributed.checkpoint` knows neither the master weights nor which stage holds a tensor.
These are plain dicts, which `torch.save` writes to one file.
"""

from collections.abc import Mapping
from typing import Any

import torch

from steplab.train.losses import LossAverage
from steplab.train.model import seed_replica
from steplab.train.optimizer_state import load_optimizer, optimizer_mismatch, save_optimizer
from steplab.train.parallel import shards
from steplab.train.plain_data import plain, random_state, set_random_state
from steplab.train.state import ModelState, host_copies, wrong_shape
from steplab.train.update import WeightUpdate

_FORMAT, _VERSION = "steplab checkpoint", 1
_PARTS = {
    "steps": int,
    "weights": Mapping,
    "buffers": Mapping,
    "masters": Mapping,
    "optimizer": Mapping | None,
    "loss_scale": Mapping | None,
    "usual_count": torch.Tensor | None,
    "random": Mapping,
}
_OPTIMIZER_PARTS = {"kind", "state", "groups", "schedule", "other_state", "other"}


class Checkpoints:
    """Saves and restores one Trainer. Every rank makes the same calls."""

    def __init__(
        self,
        model: ModelState,
        update: WeightUpdate | None,
        average: LossAverage,
        device: torch.device,
        seed: int,
    ) -> None:
        self._model, self._average, self._device, self._seed = model, average, device, seed
        self._mesh, self._update = model.mesh, update
        self._stepper = update.stepper if update else None
        self._scaler = update.scaler if update else None

    def save(self, steps: int) -> dict[str, Any]:
        """Rank 0 gets the complete checkpoint, and other ranks their own part."""
        model, mesh = self._model, self._mesh
        if self._update:
            self._update.masters.sync_from_model()
        weights = model.state_dict()
        unlisted = ((n, b) for n, b in model.rank_tensors.named_buffers() if n not in weights)
        return {
            "format": _FORMAT,
            "version": _VERSION,
            "steps": steps,
            "weights": dict(weights),
            "buffers": model.collect(host_copies(unlisted)),
            "masters": model.collect(host_copies(self._masters().items())),
            "optimizer": save_optimizer(self._stepper, model) if self._stepper else None,
            "loss_scale": plain(self._scaler.state()) if self._scaler else None,
            "usual_count": plain(self._average.usual_count),
            "random": {"pp": mesh.pp, "ranks": mesh.exchange(random_state(self._device))},
        }

    @torch.no_grad()
    def load(self, saved: Any) -> int:
        """Returns the checkpoint's step count. Changes nothing unless it fits on every rank."""
        refusal = "cannot resume from this checkpoint"
        self._model.refuse(refusal, _unreadable(saved))
        self._model.refuse(refusal, self._mismatch(saved))
        self._model.load_state_dict(saved["weights"])
        self._load_buffers(saved["buffers"])
        if self._update and self._stepper:  # for weights that were unfrozen before the save
            self._update.add_masters({*saved["masters"], *saved["optimizer"]["state"]})
        for name, master in self._masters().items():
            values = saved["masters"].get(name, saved["weights"][name])
            master.copy_(shards.shard_like(values, master))
        if self._stepper:
            load_optimizer(self._stepper, self._model, saved["optimizer"])
        if self._scaler and saved["loss_scale"]:
            for key, tensor in self._scaler.state().items():
                tensor.copy_(saved["loss_scale"][key])
        count = saved["usual_count"]
        self._average.usual_count = None if count is None else count.to(self._device)
        self._load_random(saved["random"], saved["steps"])
        return saved["steps"]

    def _masters(self) -> Mapping[str, torch.Tensor]:
        return self._update.named_masters() if self._update else {}

    def _mismatch(self, saved: Mapping[str, Any]) -> str | None:
        problems = [self._model.mismatch(saved["weights"])]
        if self._stepper:
            problems.append(optimizer_mismatch(self._stepper, self._model, saved["optimizer"]))
            stepped = self._stepper.tensors
            for name in stepped.keys() & saved["masters"].keys():
                problems.append(wrong_shape(name, saved["masters"][name], stepped[name]))
        return next(filter(None, problems), None)

    def _load_buffers(self, saved: Mapping[str, torch.Tensor]) -> None:
        """Loads non-persistent buffers. One with another dtype or shape is skipped as a cache."""
        for name, buffer in self._model.rank_tensors.named_buffers():
            values = saved.get(name)
            fits = values is not None and (values.shape, values.dtype) == (
                buffer.shape,
                buffer.dtype,
            )
            if values is not None and fits and 0 not in buffer.stride():
                buffer.copy_(values)

    def _load_random(self, saved: Mapping[str, Any], steps: int) -> None:
        mesh = self._mesh
        pp, states = saved["pp"], saved["ranks"]
        if len(states) == pp * mesh.dp:
            stage = mesh.stage if pp == mesh.pp else 0
            set_random_state(states[mesh.replica * pp + stage], self._device)
        else:  # with another dp no stream can continue, so reseed without repeating the first steps
            seed_replica(self._seed, mesh.replica, steps)


def _unreadable(saved: Any) -> str | None:
    if not (isinstance(saved, Mapping) and saved.get("format") == _FORMAT):
        return (
            "it did not come from Trainer.checkpoint(); to load weights alone, use load_state_dict"
        )
    version = saved.get("version")
    if isinstance(version, int) and version > _VERSION:
        return (
            f"its format version, {version}, is newer than this steplab can read; upgrade steplab"
        )
    if version != _VERSION:
        return f"its version, {version!r}, is unknown"
    for part, kind in _PARTS.items():
        if part not in saved or not isinstance(saved[part], kind):
            return f"its {part!r} entry is missing or damaged"
    if saved["optimizer"] is not None and not saved["optimizer"].keys() >= _OPTIMIZER_PARTS:
        return "its 'optimizer' entry is damaged"
    if not saved["random"].keys() >= {"pp", "ranks"}:
        return "its 'random' entry is damaged"
    return None

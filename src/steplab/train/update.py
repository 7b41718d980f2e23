"""The end of a step: from accumulated gradients to true ones, and then to new weights."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from steplab.spec.errors import Unsupported
from steplab.spec.setup import Setup
from steplab.spec.workload import Workload
from steplab.train import shards, torch_private
from steplab.train.holdings import Holdings
from steplab.train.optimizers import refuses_sparse
from steplab.train.precision import LossScaler
from steplab.train.replicas import Replicas, sparse_parameters
from steplab.train.stepper import Stepper


class Update:
    """Unscales, clips and, in mode train, steps.

    An fp16 parameter has an fp32 master, which is what the optimizer sees: in fp16, Adam's epsilon
    and most of its second moments would be zero.
    """

    def __init__(
        self,
        workload: Workload,
        setup: Setup,
        holdings: Holdings,
        replicas: Replicas,
        scaler: LossScaler | None,
        device: torch.device,
    ) -> None:
        self._mesh, self._device = holdings.mesh, device
        self.scaler, self._clip_norm = scaler, setup.clip_norm
        self._parameters = list(holdings.parameters())
        trained = {name: p for name, p in holdings.model.named_parameters() if p.requires_grad}
        if not trained:
            raise Unsupported("the model has no trainable parameters; try mode infer")
        self._masters: dict[Tensor, nn.Parameter] = {}
        self.stepper = None
        if setup.mode == "train":
            stepped = {name: _stepped(p, holdings.holds(name)) for name, p in trained.items()}
            held = {name for name in trained if holdings.holds(name)}
            self._masters = {
                p: stepped[name]
                for name, p in trained.items()
                if name in held and stepped[name] is not p
            }
            self.stepper = Stepper(workload, setup.optimizer, stepped, held)
        self._note_versions()
        self.optimizer = self.stepper.optimizer if self.stepper and self.stepper.active else None
        self._densify = bool(
            self.optimizer and refuses_sparse(self.optimizer) and sparse_parameters(holdings.model)
        )
        self._uneven = (
            replicas.sharded or self._mesh.pp > 1 or any(map(shards.is_sharded, self._parameters))
        )
        """Whether the ranks have different gradients, and so must agree on norms and overflows."""
        self._wide = any(p.dtype == torch.float64 for p in trained.values())
        self._counted = {
            self._masters.get(p, p)
            for name, p in holdings.named_parameters()
            if holdings.leads(name)
            and (replicas.index == 0 or p in replicas.local or shards.is_sharded(p))
        }
        """Over all ranks, these hold each value of the model once."""

    def clear_gradients(self) -> None:
        """Frees the last step's gradients."""
        for parameter in (*self._parameters, *self._masters.values()):
            parameter.grad = None

    def named_masters(self) -> dict[str, nn.Parameter]:
        """This rank's fp32 masters, by their parameters' names."""
        masters = set(self._masters.values())
        stepped = self.stepper.tensors if self.stepper else {}
        return {name: tensor for name, tensor in stepped.items() if tensor in masters}

    def stepped(self, parameter: Tensor) -> Tensor:
        """What the optimizer steps for a parameter: its master, or itself."""
        return self._masters.get(parameter, parameter)

    def gradient_of(self, parameter: Tensor) -> Tensor:
        """In fp32 for an fp16 parameter, whose own copy loses the smallest values."""
        grad = self.stepped(parameter).grad
        assert grad is not None
        return grad

    @torch.no_grad()
    def reload_masters(self) -> None:
        """Follows weights that were changed from outside."""
        _copy(list(self._masters.values()), list(self._masters))

    @torch.no_grad()
    def follow_rewritten(self) -> None:
        """Takes into the masters what the forward pass or a script has changed in place. The other
        values keep their low bits."""
        for (parameter, master), seen in zip(self._masters.items(), self._versions, strict=True):
            if torch_private.version(parameter) != seen:
                rounded, exact = _values(parameter), _values(master)
                exact.copy_(torch.where(exact.to(rounded.dtype) == rounded, exact, rounded))

    def _note_versions(self) -> None:
        self._versions = list(map(torch_private.version, self._masters))

    def apply(self, correction: Tensor | None) -> None:
        """`correction` is a factor that the gradients still lack."""
        overflow = None
        if (
            self.scaler
            or self._clip_norm
            or self._masters
            or self._densify
            or (correction is not None)
        ):
            overflow = self._finish_gradients(correction)
        if self.stepper:
            self.follow_rewritten()
            self.stepper.step(overflow)
        if self._masters:
            self._publish_masters()

    @torch.no_grad()
    def _finish_gradients(self, correction: Tensor | None) -> Tensor | None:
        grads = self._gather_gradients()
        values = list(grads.values())
        overflow = None
        if self.scaler:
            overflow = self.scaler.unscale(values, correction)
            if self._uneven:
                overflow = self._mesh.sum(overflow).clamp(max=1)
            self.scaler.update(overflow)
        elif correction is not None:
            torch_private.multiply_all(values, correction)
        if self._clip_norm:
            factor = self._clip_norm / (self._norm(grads) + 1e-6)
            torch_private.multiply_all(values, factor.clamp(max=1.0))
        return overflow

    def _gather_gradients(self) -> dict[Tensor, Tensor]:
        """The gradients' values, by the tensor that the optimizer steps."""
        grads: dict[Tensor, Tensor] = {}
        for parameter in self._parameters:
            if (grad := parameter.grad) is None:
                continue
            if grad.is_sparse:
                # A norm or an overflow shows only once repeated rows are summed.
                grad = parameter.grad = grad.to_dense() if self._densify else grad.coalesce()
            stepped = self._masters.get(parameter, parameter)
            if stepped is not parameter:
                grad = stepped.grad = grad.float()
            grads[stepped] = _values(grad)
        return grads

    def _norm(self, grads: dict[Tensor, Tensor]) -> Tensor:
        if not self._uneven:
            return torch_private.total_norm(list(grads.values()))
        own = torch_private.total_norm([g for p, g in grads.items() if p in self._counted])
        norm = self._mesh.sum(own.to(self._device, torch.float64).square()).sqrt()
        return norm if self._wide else norm.float()

    @torch.no_grad()
    def _publish_masters(self) -> None:
        """Rounds the masters' weights and true gradients back into the model."""
        targets, sources = [], []
        for parameter, master in self._masters.items():
            if parameter.grad is not None and master.grad is not None:
                targets += [parameter, parameter.grad]
                sources += [master, master.grad]
        _copy(targets, sources)
        self._note_versions()


def _stepped(parameter: nn.Parameter, held: bool) -> nn.Parameter:
    """What the optimizer is given for a parameter."""
    if parameter.dtype != torch.float16:
        return parameter
    if held:
        return nn.Parameter(parameter.detach().float())
    return nn.Parameter(parameter.new_zeros((), dtype=torch.float32).expand(parameter.shape))


def _values(tensor: Tensor) -> Tensor:
    return torch_private.stored_values(shards.own_part(tensor))


def _copy(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    torch_private.copy_all(list(map(_values, targets)), list(map(_values, sources)))

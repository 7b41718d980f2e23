"""The end of a step: from accumulated gradients to true ones, and then to new weights."""

import torch
from torch import Tensor, nn

from steplab.spec.errors import Unsupported
from steplab.spec.setup import Setup
from steplab.spec.workload import Workload
from steplab.train import torch_private
from steplab.train.optimizers import build_optimizer, refuses_sparse
from steplab.train.precision import LossScaler
from steplab.train.replicas import Replicas, sparse_parameters


class Update:
    """Unscales, clips and, in mode train, steps.

    An fp16 parameter has an fp32 master, which is what the optimizer sees: in fp16, Adam's epsilon
    and most of its second moments would be zero.
    """

    def __init__(
        self,
        workload: Workload,
        setup: Setup,
        model: nn.Module,
        replicas: Replicas,
        scaler: LossScaler | None,
    ) -> None:
        self._replicas, self._scaler, self._clip_norm = replicas, scaler, setup.clip_norm
        self._parameters = list(model.parameters())
        trained = [p for p in self._parameters if p.requires_grad]
        if not trained:
            raise Unsupported("the model has no trainable parameters; try mode infer")
        self._masters: dict[Tensor, nn.Parameter] = {}
        self.optimizer = self._schedule = None
        if setup.mode == "train":
            self._masters = {
                p: nn.Parameter(p.detach().float()) for p in trained if p.dtype == torch.float16
            }
            stepped = [self._masters.get(p, p) for p in trained]
            self.optimizer = build_optimizer(workload, setup.optimizer, stepped)
            if workload.lr_schedule:
                self._schedule = workload.lr_schedule(self.optimizer)
        self._densify = bool(
            self.optimizer and refuses_sparse(self.optimizer) and sparse_parameters(model)
        )
        self._sharded = {self._masters.get(p, p) for p in replicas.local}

    def clear_gradients(self) -> None:
        """Frees the last step's gradients."""
        for parameter in (*self._parameters, *self._masters.values()):
            parameter.grad = None

    def gradient_of(self, parameter: Tensor) -> Tensor:
        """In fp32 for an fp16 parameter, whose own copy loses the smallest values."""
        grad = self._masters.get(parameter, parameter).grad
        assert grad is not None
        return grad

    @torch.no_grad()
    def reload_masters(self) -> None:
        """Follows weights that were changed from outside."""
        torch_private.copy_all(list(self._masters.values()), list(self._masters))

    def apply(self, correction: Tensor | None) -> None:
        """`correction` is a factor that the gradients still lack."""
        overflow = None
        if (
            self._scaler
            or self._clip_norm
            or self._masters
            or self._densify
            or (correction is not None)
        ):
            overflow = self._finish_gradients(correction)
        if self.optimizer:
            self._step(self.optimizer, overflow)
        if self._masters:
            self._publish_masters()

    @torch.no_grad()
    def _finish_gradients(self, correction: Tensor | None) -> Tensor | None:
        grads = self._gather_gradients()
        values = list(grads.values())
        overflow = None
        if self._scaler:
            overflow = self._replicas.any_shard(self._scaler.unscale(values, correction))
            self._scaler.update(overflow)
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
            grads[stepped] = torch_private.stored_values(grad)
        return grads

    def _norm(self, grads: dict[Tensor, Tensor]) -> Tensor:
        shared = torch_private.total_norm([g for p, g in grads.items() if p not in self._sharded])
        if not self._replicas.sharded:
            return shared
        own = torch_private.total_norm([g for p, g in grads.items() if p in self._sharded])
        squares = self._replicas.sum(own.square().to(self._parameters[0].device, torch.float64))
        return (shared.square() + squares).sqrt().to(shared.dtype)

    def _step(self, optimizer: torch.optim.Optimizer, overflow: Tensor | None) -> None:
        if overflow is not None and overflow.is_cuda and torch_private.skips_on_device(optimizer):
            # The host does not wait for the verdict, so the schedule advances either way.
            vars(optimizer).update(grad_scale=None, found_inf=overflow)
            optimizer.step()
            del vars(optimizer)["grad_scale"], vars(optimizer)["found_inf"]
        elif overflow is not None and overflow.item():
            return
        else:
            optimizer.step()
        if self._schedule:
            self._schedule.step()

    @torch.no_grad()
    def _publish_masters(self) -> None:
        """Rounds the masters' weights and true gradients back into the model."""
        targets, sources = [], []
        for parameter, master in self._masters.items():
            if parameter.grad is not None and master.grad is not None:
                targets += [parameter, torch_private.stored_values(parameter.grad)]
                sources += [master, torch_private.stored_values(master.grad)]
        torch_private.copy_all(targets, sources)

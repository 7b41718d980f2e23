"""Sends each token to the ranks that hold its experts, and brings the outputs back."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from operator import and_
from typing import Any

import torch
from torch import Tensor

from steplab.core.errors import InputError, Unsupported
from steplab.core.setup import Setup
from steplab.train.flops.running import every_expert_on
from steplab.train.parallel import shards
from steplab.train.parallel.expert_parts import torch_private
from steplab.train.parallel.expert_parts.all_to_all import (
    RowSplits,
    all_to_all,
    depends_on,
    with_backward_of,
)
from steplab.train.parallel.expert_parts.headers import (
    DTYPES,
    CallHeader,
    GroupHeaders,
    HeaderExchange,
)
from steplab.train.parallel.expert_parts.interfaces import DenseInterface
from steplab.train.parallel.expert_parts.local_experts import LocalExperts
from steplab.train.torch_private import in_backward


class TokenDispatcher:
    """One rank's side of all the calls of experts in an ep group."""

    def __init__(
        self, modules: Sequence[LocalExperts], exchange: HeaderExchange, setup: Setup
    ) -> None:
        self._modules, self.exchange = modules, exchange
        self._rank, self._ranks = exchange.group.rank(), exchange.group.size()
        self._trains = setup.mode != "infer"
        self._calls_may_differ = not (setup.pp > 1 or setup.shards_weights)
        self._handles: list[Tensor] | None = None
        """A handle for each differentiated call of the running forward pass."""
        self.micro_batches = 0

    def call(self, number: int, *args: Any) -> Tensor:
        """What the module with this number would return if it held all its experts."""
        experts = self._modules[number]
        routed = experts.interface.route(*args)
        header = self._header(number)._replace(
            inputs_need_grad=any(tensor.requires_grad for tensor in routed.tensors),
            weights_need_grad=experts.need_grad(),
            rows_dtype=DTYPES.index(routed.tensors[0].dtype),
            weights_dtype=DTYPES.index(routed.tensors[-1].dtype),
        )
        headers = self._wait_for_turn(header, routed.counts)
        run = partial(self._run, number, routed.tensors, headers)
        if isinstance(interface := experts.interface, DenseInterface):
            return routed.restore(every_expert_on(args[0], interface.experts, run))
        return routed.restore(run())

    def run_loss(self, compute: Callable[[], Any]) -> Any:
        """Runs a forward pass, and returns its loss or `(sum, count)`. Its backward pass takes part
        in every all-to-all that another rank's does."""
        self._handles = []
        try:
            result = compute()
            if isinstance(result, tuple | list) and result and isinstance(result[0], Tensor):
                return self._end_pass(result[0]), *result[1:]
            return self._end_pass(result) if isinstance(result, Tensor) else result
        finally:
            self._handles = None

    def meet(self) -> None:
        """Returns once every rank has made all the calls that come before this point."""
        self._wait_for_turn(self._header(len(self._modules)))

    def _end_pass(self, loss: Tensor) -> Tensor:
        if "ep" in shards.mesh_dims(loss):
            raise Unsupported(
                "the loss reads the experts' weights outside their module, but under ep a rank "
                "holds only some of them; for an L2 penalty use the optimizer's weight decay, or "
                "try ep 1"
            )
        handles = self._handles if self._handles is not None else []
        unused = depends_on(loss, handles).count(False)
        headers = self._wait_for_turn(
            self._header(len(self._modules))._replace(unused_calls=unused)
        )
        if not any(each.unused_calls for each in headers.each):
            return loss
        while True:  # a call that is added may depend on earlier ones
            used = depends_on(loss, handles)
            flags = self.exchange.on_any_rank([*used, *(not each for each in used)])
            disputed = list(map(and_, flags, flags[len(used) :]))
            if not any(disputed):
                return loss
            loss = with_backward_of(loss, list(compress(handles, disputed)))

    def _header(self, number: int) -> CallHeader:
        has_grad = torch.is_grad_enabled()
        # A checkpoint would repeat the call in the backward pass, on some ranks only.
        checkpointed = torch_private.has_saved_tensor_hooks() or (self._trains and not has_grad)
        in_pass = self._handles is not None and not in_backward()
        return CallHeader(
            module=number,
            micro_batches=self.micro_batches,
            modes=has_grad + 2 * torch.is_autocast_enabled(self.exchange.device.type),
            may_differ=self._calls_may_differ and in_pass and not checkpointed,
        )

    def _wait_for_turn(self, header: CallHeader, counts: Tensor | None = None) -> GroupHeaders:
        """Meanwhile, this rank's experts serve the calls of earlier modules that it skipped."""
        while True:
            headers = self.exchange(header, counts)
            first = min(headers.each)
            self._refuse_mismatch(headers.each, first)
            callers = torch.tensor(
                [each.module == first.module for each in headers.each], device="cpu"
            )
            headers = GroupHeaders(
                [each for each in headers.each if each.module == first.module],
                headers.counts * callers[:, None],
            )
            if first.module == header.module:
                return headers
            self._run(first.module, self._no_rows(first), headers)
            header = header._replace(unused_calls=header.unused_calls + 1)

    def _refuse_mismatch(self, headers: list[CallHeader], first: CallHeader) -> None:
        if len(counts := {each.micro_batches for each in headers}) > 1:
            raise Unsupported(
                "under ep the replicas exchange tokens in every micro-batch, so all need the same "
                f"number of micro-batches, not {min(counts)} and {max(counts)}; pad the step with "
                "batches whose count is 0"
            )
        if first.module == len(self._modules):
            return
        name = self._modules[first.module].name
        callers = [each for each in headers if each.module == first.module]
        if len(callers) < len(headers) and not all(each.may_differ for each in headers):
            raise Unsupported(
                f"only some replicas call {name}, as under LayerDrop; ep allows that only without "
                "pp, sharded weights and activation checkpointing; make all replicas skip the same "
                "layers, or try ep 1"
            )
        dtypes = {(each.rows_dtype, each.weights_dtype) for each in callers}
        if len(dtypes) > 1 or any(each.modes != first.modes for each in headers):
            raise Unsupported(
                f"the replicas call {name} with different dtypes, or only some with gradients or "
                "autocast on, so they cannot share its experts; try ep 1"
            )

    def _no_rows(self, call: CallHeader) -> list[Tensor]:
        interface, device = self._modules[call.module].interface, self.exchange.device
        rows = torch.empty(0, interface.width, dtype=DTYPES[call.rows_dtype], device=device)
        weights = torch.empty(0, 1, dtype=DTYPES[call.weights_dtype], device=device)
        return [rows, weights][: interface.tensors_per_row]

    def _run(self, number: int, tensors: Sequence[Tensor], headers: GroupHeaders) -> Tensor:
        """The outputs for this rank's rows, without the ignored ones."""
        experts = self._modules[number]
        count = experts.interface.experts
        if headers.counts[:, count + 1].any():
            raise InputError(
                f"{experts.name} was called with rows that belong to none of its {count} experts"
            )
        counts = headers.counts[:, :count].unflatten(1, (self._ranks, -1))
        sent, received = counts[self._rank], counts[:, self._rank]
        splits = RowSplits(self.exchange.group, sent.sum(1).tolist(), received.sum(1).tolist())
        if sum(splits.sent) < len(tensors[0]):
            tensors = [tensor[: sum(splits.sent)] for tensor in tensors]
        if not counts.any():  # the module decides whether its weights then get zeros or no gradient
            return experts.run(tensors, received)
        has_grad = torch.is_grad_enabled()
        for_inputs = has_grad and any(each.inputs_need_grad for each in headers.each)
        for_weights = has_grad and any(each.weights_need_grad for each in headers.each)
        _, tensors = all_to_all(tensors, splits, for_inputs)
        outputs = experts.run(tensors, received) if len(tensors[0]) else experts.idle(tensors)
        handle, (outputs,) = all_to_all([outputs], splits.reversed(), for_inputs or for_weights)
        if handle.requires_grad and self._handles is not None and not in_backward():
            self._handles.append(handle)
        return outputs

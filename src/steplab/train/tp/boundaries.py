"""What happens to a module's arguments and results where a region or a run of blocks begins."""

from collections.abc import Callable
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, nn

from steplab.core.errors import Unsupported
from steplab.train.blocks import forward_of
from steplab.train.parallel.layout import per_token
from steplab.train.tp import collectives
from steplab.train.tp.collectives import TensorRanks
from steplab.train.tp.edits import EditedCalls
from steplab.train.tp.plan import ArgumentChange, EditTable, PositionAxis


class SplitModel:
    """What all the split modules of one model share."""

    def __init__(self, model: nn.Module, ranks: TensorRanks, has_cp: bool) -> None:
        self.ranks, self.is_split, self._has_cp = ranks, False, has_cp
        self._modules: dict[str, Any] = dict(model.named_modules())

    def as_one_call(
        self, function: Callable[..., Any], returns_part: bool = False
    ) -> Callable[..., Any]:
        """Hides the function's own calls from `EditedCalls` and from context parallelism."""
        marked, has_cp = per_token(function), self._has_cp
        vars(marked)["returns_part"] = returns_part  # for `PassWatch`

        def call(*args: Any) -> Any:
            is_plain = torch.compiler.is_compiling() and not has_cp
            return function(*args) if is_plain else marked(*args)

        return call

    def edit_calls(self, name: str, table: EditTable) -> None:
        module, names = self._modules[name], {key[0] for key in table}
        forward, ranks = forward_of(module), self.ranks

        @wraps(module.forward)
        def edited_forward(*args: Any, **kwargs: Any) -> Any:
            if not self.is_split:
                return forward(*args, **kwargs)
            mode = EditedCalls(name, table, names, ranks.rank, ranks.size)
            with mode:
                result = forward(*args, **kwargs)
            mode.require_same_calls()
            return result

        module.forward = edited_forward

    def change_arguments(self, name: str, changes: list[ArgumentChange]) -> None:
        by_key = {
            key: self.as_one_call(
                partial(self._changed, change.kind, change.axis), change.kind == "scatter"
            )
            for change in changes
            for key in change.keys
        }

        def hook(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            if not self.is_split:
                return None
            given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
            done: list[tuple[Tensor, Tensor]] = []
            for key, change in by_key.items():
                if isinstance(old := given.get(key), Tensor):
                    same = [new for earlier, new in done if earlier is old]
                    given[key] = same[0] if same else change(old)
                    done.append((old, given[key]))
            return tuple(given[i] for i in range(len(args))), {key: given[key] for key in kwargs}

        self._modules[name].register_forward_pre_hook(hook, prepend=True, with_kwargs=True)

    def _changed(self, kind: str, axis: PositionAxis | None, tensor: Tensor) -> Tensor:
        if axis is None:
            return collectives.sum_gradient(tensor, self.ranks)
        if kind != "scatter":
            return self._gathered(axis, kind == "gather", tensor)
        # It is an attribute of the block, so that a recomputation of the block restores it.
        self._modules[axis.first_block].steplab_positions = tensor.shape[axis.dim]
        return collectives.scatter(tensor, axis.dim, self.ranks)

    def change_results(self, name: str, axes: dict[int | None, PositionAxis], gather: bool) -> None:
        """Gathers their positions, or else scatters them."""

        def change(axis: PositionAxis, tensor: Tensor) -> Tensor:
            if gather:
                return self._gathered(axis, False, tensor)
            return collectives.scatter(tensor, axis.dim, self.ranks)

        changes = {
            key: self.as_one_call(partial(change, axis), not gather) for key, axis in axes.items()
        }

        def hook(module: nn.Module, args: Any, result: Any) -> Any:
            if not self.is_split or not changes:
                return None
            if None in changes:
                return changes[None](result)
            return type(result)(
                [changes[i](x) if i in changes else x for i, x in enumerate(result)]
            )

        self._modules[name].register_forward_hook(hook)

    def _gathered(self, axis: PositionAxis, sums_gradient: bool, tensor: Tensor) -> Tensor:
        length = getattr(self._modules[axis.first_block], "steplab_positions", 0)
        _require_length(axis, tensor, self.ranks.share(length)[1])
        return collectives.gather(tensor, axis.dim, length, self.ranks, sums_gradient)

    def add_up(self, tensor: Tensor, axis: PositionAxis | None) -> Tensor:
        """The sum of the ranks' outputs, or this rank's positions of it."""
        if axis is None:
            return collectives.add_up(tensor, self.ranks)
        _require_length(axis, tensor, self._modules[axis.first_block].steplab_positions)
        return collectives.add_up_and_scatter(tensor, axis.dim, self.ranks)


def _require_length(axis: PositionAxis, tensor: Tensor, length: int) -> None:
    if tensor.shape[axis.dim] != length:
        raise Unsupported(
            f"for this batch, the blocks from {axis.first_block} on do not run as they did when "
            "they were split by position; try sequence_parallel false"
        )

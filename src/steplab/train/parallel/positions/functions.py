"""Runs `torch.autograd.Function`s on split tensors."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from steplab.train.parallel.positions import torch_private
from steplab.train.parallel.positions.refusal import NoSplitRule, refusal
from steplab.train.parallel.positions.rules.layers import per_token
from steplab.train.parallel.positions.split import PositionSplit
from steplab.train.parallel.positions.split_tensor import (
    SplitTensor,
    TorchCall,
    local_of,
    part_of,
    whole_of,
)

_IDENTITIES = {"RegisterPostBackwardFunction", "BackwardHookFunction"}
"""With these, FSDP and a module's backward hooks learn where the backward pass is."""
_LINEAR = {"matmul_with_hp_or_float8_args", "LinearNF4"}
Splits = list[PositionSplit | None]


def apply(function: Any, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Takes the place of `function.apply`, which is `run`."""
    name = function.__name__
    if name == "_NoopSaveInputs" or not any(isinstance(each, SplitTensor) for each in args):
        return run(*args, **kwargs)
    call = TorchCall(name, run, args, kwargs)
    library = function.__module__.partition(".")[0]
    try:
        if library == "torch" and name in _IDENTITIES:
            tensors = [each for each in args if isinstance(each, Tensor)]
            return tuple(_marked(call.on(local_of), _splits(tensors)))
        if library == "torchao" and name in _LINEAR:
            return per_token(call)
        if function is torch.utils.checkpoint.CheckpointFunction:
            return _reentrant_checkpoint(call)
        if kwargs:
            raise NoSplitRule("it is given keyword arguments; pass them by position")
        context = _FunctionContext(function, _splits(args))
        return context.marked(_OnSplitTensors.apply(context, *map(local_of, args)))
    except NoSplitRule as error:
        raise refusal(call.split.ranks.model, name, str(error)) from None


def _splits(values: Sequence[Any]) -> Splits:
    return [each.split_at if isinstance(each, SplitTensor) else None for each in values]


def _marked(values: Sequence[Any], splits: Splits) -> list[Any]:
    pairs = zip(values, splits, strict=True)
    return [SplitTensor.of(v, split) if split and v is not None else v for v, split in pairs]


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _reentrant_checkpoint(call: TorchCall) -> Any:
    function, keeps_rng, *args = call.args
    inputs, outputs = _splits(args), Splits()

    def on_parts(*parts: Any) -> Any:
        result = function(*_marked(parts, inputs))
        outputs[:] = _splits(_as_tuple(result))
        return tuple(map(local_of, result)) if isinstance(result, tuple) else local_of(result)

    result = call.func(on_parts, keeps_rng, *map(local_of, args))
    marked = _marked(_as_tuple(result), outputs)
    return tuple(marked) if isinstance(result, tuple) else marked[0]


class _FunctionContext:
    """The `ctx` that the user's function sees. Its own names begin with `steplab`, apart from
    those of torch's `ctx`, because the function stores what it likes on it."""

    def __init__(self, function: Any, inputs: Splits) -> None:
        self.steplab_function, self.steplab_inputs = function, inputs
        self.steplab_outputs: Splits = []
        self.steplab_saved: Splits = []
        self.steplab_context: Any = None

    def marked(self, result: Any) -> Any:
        marked = _marked(_as_tuple(result), self.steplab_outputs)
        return tuple(marked) if isinstance(result, tuple) else marked[0]

    def save_for_backward(self, *tensors: Any) -> None:
        self.steplab_saved = _splits(tensors)
        self.steplab_context.save_for_backward(*map(local_of, tensors))

    def mark_dirty(self, *tensors: Any) -> None:
        self.steplab_context.mark_dirty(*map(local_of, tensors))

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.steplab_context.mark_non_differentiable(*map(local_of, tensors))

    def set_materialize_grads(self, value: bool) -> None:
        self.steplab_context.set_materialize_grads(value)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(_marked(self.steplab_context.saved_tensors, self.steplab_saved))

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        return self.steplab_context.needs_input_grad[1:]


class _OnSplitTensors(torch.autograd.Function):
    """Runs both passes of the user's function under the rules, with the gradients that it would
    see in one process."""

    @staticmethod
    def forward(ctx: Any, own: _FunctionContext, *parts: Any) -> Any:
        function, args = own.steplab_function, _marked(parts, own.steplab_inputs)
        ctx.own, own.steplab_context = own, weakref.proxy(ctx)
        if torch_private.has_setup_context(function):
            function.setup_context(own, tuple(args), result := function.forward(*args))
        else:
            result = function.forward(own, *args)
        own.steplab_outputs = _splits(_as_tuple(result))
        return tuple(map(local_of, result)) if isinstance(result, tuple) else local_of(result)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        own = ctx.own
        ranks = next(filter(None, own.steplab_inputs)).ranks
        true = [
            None if grad is None else (grad if split else ranks.sum(grad)) / ranks.size
            for grad, split in zip(grads, own.steplab_outputs, strict=True)
        ]
        found = _as_tuple(own.steplab_function.backward(own, *_marked(true, own.steplab_outputs)))
        return None, *(
            part_of(grad, split) * ranks.size if split and grad is not None else whole_of(grad)
            for grad, split in zip(found, own.steplab_inputs, strict=False)
        )

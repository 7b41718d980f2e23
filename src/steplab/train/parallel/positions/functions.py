"""Runs `torch.autograd.Function`s on split tensors."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointFunction

from steplab.train.parallel.positions import torch_private
from steplab.train.parallel.positions.refusal import NoSplitRule, refusal
from steplab.train.parallel.positions.rules.layers import per_token
from steplab.train.parallel.positions.split_tensor import (
    Splits,
    SplitTensor,
    TorchCall,
    local_of,
    marked,
    part_of,
    routed_function,
    splits_of,
    whole_of,
)

_IDENTITIES = {"RegisterPostBackwardFunction", "BackwardHookFunction"}
"""With these, FSDP and a module's backward hooks learn where the backward pass is."""
_LINEAR = {"matmul_with_hp_or_float8_args", "LinearNF4"}


@cache
def route_autograd_functions() -> None:
    """Autograd functions do not consult `__torch_function__`, so `apply` is replaced. That stays,
    because a checkpoint calls the model again during the backward pass."""
    stock = vars(torch.autograd.Function)["apply"]

    def apply(function: type, /, *args: Any, **kwargs: Any) -> Any:
        return _apply(function, stock.__get__(None, function), args, kwargs)

    torch.autograd.Function.apply = classmethod(apply)


def _apply(function: Any, run: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Takes the place of `function.apply`, which is `run`."""
    name = function.__name__
    if name == "_NoopSaveInputs" or not any(isinstance(each, SplitTensor) for each in args):
        return run(*args, **kwargs)
    call = TorchCall(name, run, args, kwargs)
    try:
        with routed_function():
            return _on_split_tensors(function, call)
    except NoSplitRule as error:
        raise refusal(call.split.ranks.model, name, str(error)) from None


def _on_split_tensors(function: Any, call: TorchCall) -> Any:
    library = function.__module__.partition(".")[0]
    if library == "torch" and call.name in _IDENTITIES:
        tensors = [each for each in call.args if isinstance(each, Tensor)]
        return tuple(marked(call.on(local_of), splits_of(tensors)))
    if library == "torchao" and call.name in _LINEAR:
        return per_token(call)
    if function is CheckpointFunction:
        return _reentrant_checkpoint(call)
    if call.kwargs:
        raise NoSplitRule("it is given keyword arguments; pass them by position")
    context = _FunctionContext(function, splits_of(call.args))
    result = _OnSplitTensors.apply(context, *map(local_of, call.args))
    return _marked_result(result, context.steplab_outputs)


def _as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _marked_result(result: Any, splits: Splits) -> Any:
    each = marked(_as_tuple(result), splits)
    return tuple(each) if isinstance(result, tuple) else each[0]


def _reentrant_checkpoint(call: TorchCall) -> Any:
    function, keeps_rng, *args = call.args
    inputs, outputs = splits_of(args), Splits()

    def on_parts(*parts: Any) -> Any:
        result = function(*marked(parts, inputs))
        outputs[:] = splits_of(_as_tuple(result))
        return tuple(map(local_of, result)) if isinstance(result, tuple) else local_of(result)

    result = call.func(on_parts, keeps_rng, *map(local_of, args))
    return _marked_result(result, outputs)


class _FunctionContext:
    """The `ctx` that the user's function sees. Its own names begin with `steplab`, apart from
    those of torch's `ctx`, because the function stores what it likes on it."""

    def __init__(self, function: Any, inputs: Splits) -> None:
        self.steplab_function, self.steplab_inputs = function, inputs
        self.steplab_outputs: Splits = []
        self.steplab_saved: Splits = []
        self.steplab_context: Any = None

    def save_for_backward(self, *tensors: Any) -> None:
        self.steplab_saved = splits_of(tensors)
        self.steplab_context.save_for_backward(*map(local_of, tensors))

    def mark_dirty(self, *tensors: Any) -> None:
        self.steplab_context.mark_dirty(*map(local_of, tensors))

    def mark_non_differentiable(self, *tensors: Any) -> None:
        self.steplab_context.mark_non_differentiable(*map(local_of, tensors))

    def set_materialize_grads(self, value: bool) -> None:
        self.steplab_context.set_materialize_grads(value)

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(marked(self.steplab_context.saved_tensors, self.steplab_saved))

    @property
    def needs_input_grad(self) -> tuple[bool, ...]:
        return self.steplab_context.needs_input_grad[1:]


class _OnSplitTensors(torch.autograd.Function):
    """Runs both passes of the user's function under the rules, with the gradients that it would
    see in one process."""

    @staticmethod
    def forward(ctx: Any, own: _FunctionContext, *parts: Any) -> Any:
        function, args = own.steplab_function, marked(parts, own.steplab_inputs)
        ctx.own, own.steplab_context = own, weakref.proxy(ctx)
        if torch_private.has_setup_context(function):
            function.setup_context(own, tuple(args), result := function.forward(*args))
        else:
            result = function.forward(own, *args)
        own.steplab_outputs = splits_of(_as_tuple(result))
        return tuple(map(local_of, result)) if isinstance(result, tuple) else local_of(result)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        own = ctx.own
        ranks = next(filter(None, own.steplab_inputs)).ranks
        true = [
            None if grad is None else (grad if split else ranks.sum(grad)) / ranks.size
            for grad, split in zip(grads, own.steplab_outputs, strict=True)
        ]
        found = _as_tuple(own.steplab_function.backward(own, *marked(true, own.steplab_outputs)))
        return None, *(
            part_of(grad, split) * ranks.size if split and grad is not None else whole_of(grad)
            for grad, split in zip(found, own.steplab_inputs, strict=False)
        )

"""Finds out how a language model turns the output of its head into logits.

Many scale or cap it first, each under its own config key. So the model's own `forward` is run once
without storage and without its layers, and the calls that follow the head are recorded.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from steplab.core.errors import InputError

_PER_TOKEN = {
    *("add", "sub", "mul", "div", "truediv", "rmul", "radd", "imul", "itruediv", "idiv", "iadd"),
    *("tanh", "sigmoid", "clamp", "clip", "float", "contiguous", "clone", "log_softmax"),
}
_SHAPE = (2, 3)


class LogitCall(NamedTuple):
    """A torch function, and its arguments after the logits."""

    function: Callable[..., Tensor]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class HeadDescription(NamedTuple):
    path: str
    """The name of the module that gives each token a score for every word."""
    weights: tuple[str, ...]
    words: int
    calls: tuple[LogitCall, ...]
    """What makes logits of its output."""


def describe_head(build: Callable[[], Any], options: dict[str, Any]) -> HeadDescription:
    """`options` are the keyword arguments that the model's forward needs."""
    with torch.random.fork_rng(devices=[]), torch.device("meta"):
        model = build().double()  # so that a cast to fp32 shows
        head = model.get_output_embeddings()
        if not isinstance(head, nn.Linear):
            raise _refusal(model, "its head is not one linear layer")
        recorder = _LogitRecorder(head)
        width = _skip_layers(model, head)
        try:
            logits = _run(model, recorder, options, width)
        except Exception as error:  # the model's own code may raise anything
            raise _refusal(model, f"its head does not run without its layers ({error})") from error
    if problem := recorder.problem(logits):
        raise _refusal(model, problem)
    path = next(name for name, module in model.named_modules() if module is head)
    weights = tuple(name for name, _ in head.named_parameters())
    return HeadDescription(path, weights, head.out_features, tuple(recorder.calls))


def _refusal(model: nn.Module, cause: str) -> InputError:
    name = type(model).__name__
    return InputError(f"loss=chunked does not apply to {name}, since {cause}; use loss=plain")


def _skip_layers(model: Any, head: nn.Linear) -> list[int]:
    """Layers may read values, which meta tensors lack. Returns the widths that they may output."""
    text = model.config.get_text_config()
    widths = [head.in_features, getattr(text, "hidden_size", head.in_features)]
    widths.append(2 * widths[-1])  # reversible layers return two streams

    def forward(*_: Any, **__: Any) -> _LayersOutput:
        return _LayersOutput(torch.empty(*_SHAPE, widths[0], dtype=torch.float64))

    for module in model.modules():
        is_body = module in (model.base_model, model.get_decoder()) or hasattr(module, "base_model")
        if is_body and head not in module.modules():
            module.forward = forward
    return widths


def _run(model: Any, recorder: "_LogitRecorder", options: dict[str, Any], widths: list[int]) -> Any:
    while True:
        try:
            with recorder:
                return model(input_ids=torch.zeros(_SHAPE, dtype=torch.long), **options).logits
        except RuntimeError:
            del widths[0]
            if not widths:
                raise


class _LayersOutput:
    """Has hidden states, and None for everything else."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state, None, None, None)[index]

    def __getattr__(self, name: str) -> None:
        return None


class _LogitRecorder(TorchFunctionMode):
    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.calls: list[LogitCall] = []
        self._outputs: list[Tensor] = []
        self._latest: Any = None
        self._unknown: str | None = None
        head.register_forward_hook(self._start)

    def _start(self, _head: nn.Module, _inputs: Any, output: Tensor) -> None:
        self._outputs.append(output)
        self._latest = output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.__name__.strip("_")
        result = func(*args, **kwargs)
        uses_logits = self._outputs and any(a is self._latest for a in (*args, *kwargs.values()))
        if uses_logits and (isinstance(result, Tensor) or name == "setitem"):
            if args and args[0] is self._latest and _is_per_token(name, args[1:], kwargs):
                self.calls.append(LogitCall(func, args[1:], kwargs))
                self._latest = result
            elif not (name in ("to", "type", "type_as") and result is self._latest):
                self._unknown = self._unknown or name
        return result

    def problem(self, logits: Any) -> str | None:
        if len(self._outputs) != 1 or self._outputs[0].shape[:-1] != _SHAPE:
            return "it does not call its head once on all tokens"
        if self._unknown or logits is not self._latest:
            return f"it applies {self._unknown or 'other layers'} to the output of its head"
        return None


def _is_per_token(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    given = (*args, *kwargs.values())
    if name == "getitem":  # drops the words that pad the vocabulary
        *tokens, words = args[0] if isinstance(args[0], tuple) else (None, None)
        return isinstance(words, slice) and tokens in ([...], [slice(None)] * 2)
    if name == "to":
        return given == (torch.float32,)
    if name == "log_softmax":
        return [each for each in given if each is not None][:1] == [-1]
    return name in _PER_TOKEN and all(isinstance(each, int | float | None) for each in given)

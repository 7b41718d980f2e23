"""Infers the shapes, strides and dtypes of an operator's results without running it.

It uses torch's meta kernels. The rules here replace those that are missing, slow, or return other
strides than the real kernel.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from steplab.predict.recording import torch_private
from steplab.predict.recording.memory import TensorMetadata
from steplab.predict.recording.trees import leaves, mapped

_META = torch.device("meta")
_GATES = {0: 1, 1: 1, 2: 4, 3: 3}
"""The gates of a recurrent cell, by cuDNN's number for its kind."""


class ReturnedArgument(NamedTuple):
    """A result that is one of the arguments, by its place among their tensors."""

    position: int


class InferredResult(NamedTuple):
    result: Any
    """With a `TensorMetadata` or a `ReturnedArgument` in place of each tensor."""
    resized: tuple[tuple[int, TensorMetadata], ...] = ()
    """Arguments that get another shape, as an `out=` does."""


def infer(operator: Any, args: Any, kwargs: dict[str, Any], on_gpu: bool) -> InferredResult:
    """A sparse argument counts as a dense one."""
    args, kwargs = mapped(on_meta, (tuple(args), kwargs))
    if "device" in (named := torch_private.by_name(operator, args, kwargs)):
        kwargs = {key: v for key, v in kwargs.items() if key != "pin_memory"} | {"device": _META}
    tensors = leaves((args, *kwargs.values()))
    before = [tensor.shape for tensor in tensors]
    name = torch_private.short_name(operator)
    rule = None if "out" in named else _RULES.get(name) or (not on_gpu and _CPU_RULES.get(name))
    result = rule(named) if rule else operator(*args, **kwargs)
    places = {id(tensor): ReturnedArgument(index) for index, tensor in enumerate(tensors)}
    return InferredResult(
        mapped(lambda tensor: places.get(id(tensor)) or TensorMetadata.of(tensor), result),
        tuple((i, TensorMetadata.of(t)) for i, t in enumerate(tensors) if t.shape != before[i]),
    )


def on_meta(tensor: Tensor) -> Tensor:
    if tensor.layout is not torch.strided:
        return _new(tensor.shape, tensor.dtype)
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=_META)


def _new(shape: Any, dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    formats = {4: torch.channels_last, 5: torch.channels_last_3d} if channels_last else {}
    layout = formats.get(len(shape), torch.contiguous_format)
    return torch.empty(shape, dtype=dtype, device=_META, memory_format=layout)


def _like(tensor: Tensor, channels_last: bool = False) -> Tensor:
    return _new(tensor.shape, tensor.dtype, channels_last)


def _wanted(mask: list[bool], *tensors: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(tensor if wanted else None for wanted, tensor in zip(mask, tensors, strict=True))


def convolves_channels_last(source: Tensor, weight: Tensor) -> bool:
    return any(map(torch_private.prefers_channels_last, (source, weight)))


def _convolution(a: dict[str, Any]) -> Tensor:
    if a["input"].dtype != a["weight"].dtype:
        raise RuntimeError(f"a convolution of {a['input'].dtype} by {a['weight'].dtype} weights")
    result = torch.ops.aten.convolution.default(*a.values())
    return _like(result, convolves_channels_last(a["input"], a["weight"]))


def _convolution_backward(a: dict[str, Any]) -> Any:
    last = convolves_channels_last(a["input"], a["weight"])
    bias = _new(a["grad_output"].shape[1:2], a["weight"].dtype)
    return _wanted(a["output_mask"], _like(a["input"], last), _like(a["weight"], last), bias)


def _normalised(source: Tensor) -> Tensor:
    return _like(source, torch_private.prefers_channels_last(source))


def _batch_norm(a: dict[str, Any]) -> Any:
    source = a["input"]
    dtype = next(t for t in (a["weight"], a["running_mean"], source) if t is not None).dtype
    channels = source.shape[1] if a["training"] else 0
    if a["weight"] is not None and a["weight"].numel() != source.shape[1]:
        raise RuntimeError(f"a batch norm of {a['weight'].numel()} channels got {source.shape[1]}")
    return _normalised(source), _new([channels], dtype), _new([channels], dtype)


def _batch_norm_backward(a: dict[str, Any]) -> Any:
    source = a["input"]
    dtype = (source if a["weight"] is None else a["weight"]).dtype
    affine = [_new(source.shape[1:2], dtype) for _ in range(2)]
    return _wanted(a.get("output_mask", [True] * 3), _normalised(source), *affine)


def _group_norm_backward(a: dict[str, Any]) -> Any:
    dtype = (a["input"] if a["weight"] is None else a["weight"]).dtype
    affine = [_new([a["C"]], dtype) for _ in range(2)]
    return _wanted(a["output_mask"], _normalised(a["input"]), *affine)


def _layer_norm_backward(a: dict[str, Any]) -> Any:
    affine = (None if a[key] is None else _like(a[key]) for key in ("weight", "bias") if key in a)
    return _wanted(a["output_mask"], _like(a["input"]), *affine)


def _rms_norm(a: dict[str, Any]) -> Any:
    source, inner = a["input"], len(a["normalized_shape"])
    return _like(source), _new([*source.shape[:-inner], *[1] * inner], torch.float32)


def _softmax(a: dict[str, Any]) -> Tensor:
    return _new(a["self"].shape, torch.float32 if a["half_to_float"] else a["self"].dtype)


def _softmax_backward(a: dict[str, Any]) -> Tensor:
    return _new(a["output"].shape, a["input_dtype"])


def _table_gradient(a: dict[str, Any]) -> Tensor:
    gradient = a["grad"] if "grad" in a else a["grad_output"]
    return _new([a["num_weights"], gradient.shape[-1]], gradient.dtype)


def _embedding_bag_on_cpu(a: dict[str, Any]) -> Any:
    """For a plain sum, the CPU's kernel returns an empty `offset2bag`."""
    weight, indices = a["weight"], a["indices"]
    bags = len(a["offsets"]) - a["include_last_offset"]
    plain = a["mode"] == 0 and a["padding_idx"] < 0 and weight.dtype != torch.float64
    return (
        _new([bags, weight.shape[1]], weight.dtype),
        _new([0 if plain else len(indices)], indices.dtype),
        _new([bags], indices.dtype),
        _new([bags, weight.shape[1]] if a["mode"] == 2 else [bags], indices.dtype),
    )


def _cudnn_rnn(a: dict[str, Any]) -> Any:
    """cuDNN keeps each step's gates and states for the backward pass."""
    source, hidden, cell = a["input"], a["hx"], a["cx"]
    directions = 1 + a["bidirectional"]
    output = _new([*source.shape[:-1], directions * hidden.shape[-1]], source.dtype)
    states = math.prod(source.shape[:-1]) * a["num_layers"] * directions * a["hidden_size"]
    reserve = states * (_GATES[a["mode"]] + 2) * source.element_size() * a["train"]
    flat = a["weight_buf"]
    return (
        output,
        _like(hidden),
        _new([0], source.dtype) if cell is None else _like(cell),
        _new([reserve], torch.uint8),
        _new([sum(w.numel() for w in a["weight"])], source.dtype) if flat is None else flat,
    )


def _cudnn_rnn_backward(a: dict[str, Any]) -> Any:
    states = (None if a[key] is None else _like(a[key]) for key in ("input", "hx", "cx"))
    return *_wanted(a["output_mask"][:3], *states), list(map(_like, a["weight"]))


def _onednn_rnn(a: dict[str, Any]) -> Any:
    """oneDNN's workspace has the gates, the states and the states' gradients, in float32."""
    source, hidden = a["input"], a["hidden_size"]
    steps, batch, inputs = source.shape
    words = batch * (steps * 5 * hidden + (steps + 1) * (4 * max(inputs, hidden) + 6 * hidden))
    workspace = _new([4 * words], torch.uint8) if torch.is_grad_enabled() or a["train"] else None
    return _new([steps, batch, hidden], source.dtype), _like(a["hx_"]), _like(a["cx_"]), workspace


def _onednn_rnn_backward(a: dict[str, Any]) -> Any:
    keys = ("input", "weight1", "weight2", "weight3", "weight4", "hx_", "cx_tmp")
    return tuple(_like(a[key]) for key in keys)


def _gru_cell(a: dict[str, Any]) -> Any:
    batch, hidden = a["hx"].shape
    return _like(a["hx"]), _new([batch, 5 * hidden], a["hx"].dtype)


def _gru_cell_backward(a: dict[str, Any]) -> Any:
    (batch, hidden), dtype = a["grad_hy"].shape, a["grad_hy"].dtype
    gates = [_new([batch, 3 * hidden], dtype) for _ in range(2)]
    biases = [_new([3 * hidden], dtype) if a["has_bias"] else None for _ in range(2)]
    return *gates, _like(a["grad_hy"]), *biases


def _grouped_product(a: dict[str, Any]) -> Tensor:
    """The meta kernel takes only bfloat16."""
    left, right = a["self"], a["mat2"]
    groups = len(a["offs"]) if left.ndim == right.ndim == 2 else len(left)
    shape = [groups] * (left.ndim == right.ndim) + [left.shape[-2], right.shape[-1]]
    return _new(shape, a["out_dtype"] or left.dtype)


_Rule = Callable[[dict[str, Any]], Any]
_RULES: dict[str, _Rule] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "cudnn_batch_norm": lambda a: (*_batch_norm(a), _new([0], torch.uint8)),
    "cudnn_batch_norm_backward": _batch_norm_backward,
    "native_group_norm_backward": _group_norm_backward,
    "native_layer_norm_backward": _layer_norm_backward,
    "_fused_rms_norm": _rms_norm,
    "_fused_rms_norm_backward": _layer_norm_backward,
    "_softmax": _softmax,
    "_log_softmax": _softmax,
    "_safe_softmax": lambda a: _new(a["self"].shape, a["dtype"] or a["self"].dtype),
    "_softmax_backward_data": _softmax_backward,
    "_log_softmax_backward_data": _softmax_backward,
    "embedding_dense_backward": _table_gradient,
    "_embedding_bag_backward": _table_gradient,
    "_embedding_bag_dense_backward": _table_gradient,
    "_cudnn_rnn": _cudnn_rnn,
    "_cudnn_rnn_backward": _cudnn_rnn_backward,
    "mkldnn_rnn_layer": _onednn_rnn,
    "mkldnn_rnn_layer_backward": _onednn_rnn_backward,
    "_thnn_fused_gru_cell": _gru_cell,
    "_thnn_fused_gru_cell_backward": _gru_cell_backward,
    "_grouped_mm": _grouped_product,
    "histc": lambda a: _new([a["bins"]], a["self"].dtype),
}
_CPU_RULES: dict[str, _Rule] = {
    "_embedding_bag": _embedding_bag_on_cpu,
    "_embedding_bag_forward_only": _embedding_bag_on_cpu,
}

"""Counts an operator's FLOPs and bytes moved, from the input shapes that the trace recorded.

torch.utils.flop_counter has such formulas, but `trace` does not import torch, and a trace lacks the
output shapes that they need. They also count neither bytes nor backend operators such as
`mkldnn_convolution`.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from steplab.trace.events import OperatorInputs

_TYPES = {
    name.lower(): (name, size)
    for size, names in {
        1: "bool,byte,char,signed char,unsigned char,Float8_e4m3fn,Float8_e5m2",
        2: "Half,BFloat16,short,short int",
        4: "float,int",
        8: "double,long,long int",
    }.items()
    for name in names.split(",")
}
# The argument index of the left matrix.
_PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_int_mm": 0, "addmm": 1, "baddbmm": 1}
_PRODUCTS |= {"addmm_": 1, "baddbmm_": 1, "_addmm_activation": 1}
# The argument indexes of stride, padding and dilation.
_CONVOLUTIONS = {
    "cudnn_convolution": (3, 2, 4),
    "mkldnn_convolution": (4, 3, 5),
    "miopen_convolution": (4, 3, 5),
    "miopen_depthwise_convolution": (4, 3, 5),
    "_conv_depthwise2d": (4, 5, 6),
    "_slow_conv2d_forward": (4, 5, None),
}
# The sequence dimension, and the argument indexes of the causal flag and the sliding window.
_ATTENTION = {
    "_scaled_dot_product_flash_attention_for_cpu": (2, 4, None),
    "_scaled_dot_product_flash_attention_for_cpu_backward": (2, 7, None),
    "_flash_attention_forward": (1, 8, 11),
    "_flash_attention_backward": (1, 11, 15),
    "_efficient_attention_forward": (1, 9, 13),
    "_efficient_attention_backward": (1, 14, 18),
    "_scaled_dot_product_cudnn_attention": (2, 6, None),
    "_scaled_dot_product_cudnn_attention_backward": (2, 14, None),
    "_cudnn_attention_forward": (2, 10, None),
    "_cudnn_attention_backward": (2, 14, None),
}
# These read each input once and write one tensor of the inputs' common shape. The number says how
# many leading arguments may be inputs. A tensor after those is an `out=` argument.
_ELEMENTWISE = {
    name: count
    for count, names in {
        1: """neg sqrt rsqrt exp log abs tanh sigmoid relu gelu silu hardtanh leaky_relu threshold
            reciprocal _softmax _log_softmax""",
        2: """add sub mul div pow clamp_min masked_fill threshold_backward gelu_backward
            silu_backward tanh_backward sigmoid_backward _softmax_backward_data
            _log_softmax_backward_data""",
        3: "clamp addcmul addcdiv lerp native_layer_norm native_batch_norm cudnn_batch_norm",
    }.items()
    for name in names.split()
}


Outputs = dict[tuple[Any, ...], Any]
"""A convolution's output shape, by the shapes of its input and weight."""


class OperatorWork(NamedTuple):
    flops: float | None = None
    bytes: float | None = None
    """A lower bound on the bytes read and written."""


def element_bytes(dtype: str) -> int | None:
    return _type(dtype)[1]


def tensor_type(inputs: OperatorInputs) -> str | None:
    """The type of the first input that is a tensor."""
    return next((name for name, _ in map(_type, inputs.types) if name), None)


def _type(dtype: str) -> tuple[str | None, int | None]:
    """Its name as the profiler spells it, and its bytes."""
    return _TYPES.get(dtype.strip().lower().removeprefix("c10::"), (None, None))


def cost_of(name: str, inputs: OperatorInputs, outputs: Outputs | None = None) -> OperatorWork:
    """A field is None if the trace lacks something that it depends on."""
    try:
        flops, elements = _count(name.removeprefix("aten::"), inputs, outputs or {})
        size = element_bytes(tensor_type(inputs) or "")
        if name == "aten::copy_":
            moved = _stored(inputs, 1) * (element_bytes(inputs.types[1]) or 0)
            return OperatorWork(None, float(moved + elements * size) if moved and size else None)
        return OperatorWork(
            float(flops) or None, float(elements * size) if elements and size else None
        )
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
        # An overload with other arguments, or arguments that were not recorded.
        return OperatorWork()


def _count(name: str, inputs: OperatorInputs, outputs: Outputs) -> tuple[float, int]:
    """The FLOPs, and the number of elements moved. Each is 0 if unknown."""
    dims = inputs.dims
    if name in _PRODUCTS:
        at = _PRODUCTS[name]
        (*batch, rows, inner), (*_, same, columns) = dims[at], dims[at + 1]
        out = _size((*batch, rows, columns)) * (inner == same)
        return 2 * out * inner, out and out + sum(_stored(inputs, i) for i in range(at + 2))
    if name in _CONVOLUTIONS:
        stated = any(inputs.values)
        out = (
            _convolution_output_size(inputs, *_CONVOLUTIONS[name])
            if stated
            else _size(outputs[dims[:2]])
        )
        return 2 * out * _size(dims[1][1:]), out + _size(dims[0]) + _size(dims[1])
    if name == "convolution_backward":
        gradients = inputs.values[10].split(",")[:2]
        positions = dims[1] if inputs.values[7] == "True" else dims[0]
        return 2 * _size(positions) * _size(dims[2][1:]) * sum("True" in g for g in gradients), 0
    # This one has a first shape only if it was given the inputs of its caller.
    weight_gradient = name == "cudnn_convolution_backward_weight" and dims[0]
    if weight_gradient or name == "cudnn_convolution_backward_input":
        return 2 * _size(dims[1]) * _size(dims[2][1:]), 0
    if name in ("copy_", "fill_", "zero_"):
        return 0, _size(dims[0])
    if name.removesuffix("_") in _ELEMENTWISE:
        return 0, _elementwise(name, inputs)
    return _attention(name, inputs) if name in _ATTENTION else 0, 0


def _size(shape: Any) -> int:
    return math.prod(int(length) for length in shape)


def _stored(inputs: OperatorInputs, at: int) -> int:
    """A tensor's elements, counting an expanded dimension once."""
    shape = inputs.dims[at]
    strides = inputs.strides[at] if at < len(inputs.strides) else ()
    if len(strides) == len(shape):
        shape = [length for length, stride in zip(shape, strides, strict=True) if stride]
    return _size(shape)


def _elementwise(name: str, inputs: OperatorInputs) -> int:
    read = inputs.dims[: _ELEMENTWISE[name.removesuffix("_")]]
    tensors = [i for i, shape in enumerate(read) if shape]
    if not tensors or len({element_bytes(inputs.types[i]) for i in tensors}) > 1:
        return 0
    shapes = [inputs.dims[i] for i in tensors]
    out = shapes[0] if "norm" in name else np.broadcast_shapes(*shapes)
    return _size(out) + sum(_stored(inputs, i) for i in tensors)


def _convolution_output_size(inputs: OperatorInputs, *places: int | None) -> int:
    """The number of elements in the output."""
    (batch, _, *image), (channels, _, *window) = inputs.dims[:2]
    settings = [[1] if at is None else json.loads(inputs.values[at]) for at in places]
    stride, padding, dilation = (s * len(image) if len(s) == 1 else s for s in settings)
    sides = zip(image, window, stride, padding, dilation, strict=True)
    out = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sides]
    return _size((batch, channels, *out))


def _attention(name: str, inputs: OperatorInputs) -> float:
    """Two products forward and five backward; a causal mask halves each."""
    length_at, causal_at, window_at = _ATTENTION[name]
    backward = "backward" in name
    query, key, value = inputs.dims[backward : backward + 3]
    causal = {"True": 1, "1": 1, "2": 1, "False": 0, "0": 0}[inputs.values[causal_at]]
    sliding = window_at and "".join(inputs.values[window_at : window_at + 1]) not in ("", "-1", "0")
    # The trace does not give the lengths of packed sequences.
    packed = len(query) != 4 or (name.startswith("_efficient") and inputs.dims[4 + 2 * backward])
    if packed or sliding or (causal and query[length_at] != key[length_at]):
        return 0
    widths = 3 * query[3] + 2 * value[3] if backward else query[3] + value[3]
    return float(2 * _size(query[:3]) * key[length_at] * widths / (1 + causal))


def convolution_outputs(calls: Iterable[tuple[str, OperatorInputs]]) -> Outputs:
    """Older files lack strides and padding, but a backward call has the output's gradient."""
    found = defaultdict(set)
    for name, inputs in calls:
        if len(inputs.dims) >= 3:
            first, second, weight = inputs.dims[:3]
            image, out = (first, second) if "cudnn" in name else (second, first)
            found[image, weight].add(out)
    return {key: shapes.pop() for key, shapes in found.items() if len(shapes) == 1}

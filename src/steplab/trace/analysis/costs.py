"""An operator's arithmetic and memory traffic, from the shapes of its inputs."""

import json
import math
from typing import Any, NamedTuple

import numpy as np

from steplab.trace.events import Inputs

_BYTES = {
    name: size
    for size, names in {
        1: "bool,byte,char,signed char,unsigned char,float8_e4m3fn,float8_e5m2",
        2: "half,bfloat16,short,short int",
        4: "float,int",
        8: "double,long,long int",
    }.items()
    for name in names.split(",")
}
# Where the first of the two factors stands.
_PRODUCTS = {"mm": 0, "bmm": 0, "_scaled_mm": 0, "_int_mm": 0, "addmm": 1, "baddbmm": 1}
# Where stride, padding and dilation stand.
_CONVOLUTIONS = {
    "cudnn_convolution": (3, 2, 4),
    "mkldnn_convolution": (4, 3, 5),
    "miopen_convolution": (4, 3, 5),
    "miopen_depthwise_convolution": (4, 3, 5),
    "_conv_depthwise2d": (4, 5, 6),
    "_slow_conv2d_forward": (4, 5, None),
}
# These read each input once and write one tensor of the inputs' common shape.
_ELEMENTWISE = """add sub mul div neg sqrt rsqrt exp log pow abs tanh sigmoid relu gelu silu clamp
    clamp_min hardtanh leaky_relu threshold addcmul addcdiv lerp reciprocal masked_fill _softmax
    _log_softmax threshold_backward gelu_backward silu_backward tanh_backward sigmoid_backward
    _softmax_backward_data _log_softmax_backward_data native_layer_norm native_batch_norm
    cudnn_batch_norm"""
_ELEMENTWISE_NAMES = frozenset(_ELEMENTWISE.split())


class Cost(NamedTuple):
    flops: float | None = None
    bytes: float | None = None
    """The least that must be read and written."""


def element_bytes(dtype: str) -> int | None:
    return _BYTES.get(dtype.removeprefix("c10::").lower())


def tensor_type(inputs: Inputs) -> str | None:
    """The type of the first input that is a tensor."""
    return next((t.removeprefix("c10::") for t in inputs.types if element_bytes(t)), None)


def cost_of(name: str, inputs: Inputs) -> Cost:
    """Unknown wherever the file leaves out something that the answer depends on."""
    try:
        flops, elements = _count(name.removeprefix("aten::"), inputs)
        size = element_bytes(tensor_type(inputs) or "")
        if name == "aten::copy_":
            moved = _stored(inputs, 1) * (element_bytes(inputs.types[1]) or 0)
            return Cost(None, float(moved + elements * size) if moved and size else None)
        return Cost(float(flops) or None, float(elements * size) if elements and size else None)
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError):
        return Cost()  # an overload with other arguments, or arguments that were not recorded


def _count(name: str, inputs: Inputs) -> tuple[float, int]:
    """Operations, and elements moved; 0 where unknown."""
    dims = inputs.dims
    if name in _PRODUCTS:
        at = _PRODUCTS[name]
        (*batch, rows, inner), (*_, same, columns) = dims[at], dims[at + 1]
        out = _size((*batch, rows, columns)) * (inner == same)
        return 2 * out * inner, out and out + sum(_stored(inputs, i) for i in range(at + 2))
    if name in _CONVOLUTIONS:
        out = _convolved(inputs, *_CONVOLUTIONS[name])
        return 2 * out * _size(dims[1][1:]), out + _size(dims[0]) + _size(dims[1])
    if name == "convolution_backward":
        gradients = inputs.values[10].split(",")[:2]
        positions = dims[1] if inputs.values[7] == "True" else dims[0]
        return 2 * _size(positions) * _size(dims[2][1:]) * sum("True" in g for g in gradients), 0
    if name == "cudnn_convolution_backward_input":
        return 2 * _size(dims[1]) * _size(dims[2][1:]), 0
    if name in ("copy_", "fill_", "zero_"):
        return 0, _size(dims[0])
    if name.removesuffix("_") in _ELEMENTWISE_NAMES:
        return 0, _elementwise(name, inputs)
    return _attention(name, inputs), 0


def _size(shape: Any) -> int:
    return math.prod(int(length) for length in shape)


def _stored(inputs: Inputs, at: int) -> int:
    """A tensor's elements, counting an expanded dimension once."""
    shape = inputs.dims[at]
    strides = inputs.strides[at] if at < len(inputs.strides) else ()
    if len(strides) == len(shape):
        shape = [length for length, stride in zip(shape, strides, strict=True) if stride]
    return _size(shape)


def _elementwise(name: str, inputs: Inputs) -> int:
    tensors = [i for i, shape in enumerate(inputs.dims) if shape]
    if not tensors or len({element_bytes(inputs.types[i]) for i in tensors}) > 1:
        return 0
    shapes = [inputs.dims[i] for i in tensors]
    out = shapes[0] if "norm" in name else np.broadcast_shapes(*shapes)
    return _size(out) + sum(_stored(inputs, i) for i in tensors)


def _convolved(inputs: Inputs, *places: int | None) -> int:
    """The number of elements in the output."""
    (batch, _, *image), (channels, _, *window) = inputs.dims[:2]
    settings = [[1] if at is None else json.loads(inputs.values[at]) for at in places]
    stride, padding, dilation = (s * len(image) if len(s) == 1 else s for s in settings)
    sides = zip(image, window, stride, padding, dilation, strict=True)
    out = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in sides]
    return _size((batch, channels, *out))


def _attention(name: str, inputs: Inputs) -> float:
    """Two products forward and five backward; a causal mask spares half of each."""
    if not name.startswith("_scaled_dot_product_flash_attention_for_cpu"):
        if name not in ("_flash_attention_forward", "_flash_attention_backward"):
            return 0
        length_at, causal_at = 1, 11 if "backward" in name else 8
    else:
        length_at, causal_at = 2, 7 if "backward" in name else 4
    query, key = inputs.dims[1:3] if "backward" in name else inputs.dims[:2]
    if len(query) != 4:  # packed sequences, whose lengths the trace does not give
        return 0
    spared = {"True": 0.5, "False": 1.0}[inputs.values[causal_at]]
    return float(2 * _size(query) * key[length_at] * (5 if "backward" in name else 2) * spared)

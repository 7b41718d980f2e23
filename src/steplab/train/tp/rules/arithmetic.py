"""The calls that compute: elementwise ones, reductions, norms, products and attention."""

from collections.abc import Hashable

from steplab.train.tp import graph
from steplab.train.tp.graph import TracedCall, TracedTensor, flatten
from steplab.train.tp.rules.table import (
    along,
    by_labels,
    from_the_end,
    mixes,
    reordered,
    rule,
    section_range,
    uneven,
)
from steplab.train.tp.splits import CallOnParts, SplitDim, Splits

ATTENTION = "scaled_dot_product_attention"
DROPOUTS = {"dropout", "alpha_dropout"}
RANDOM = {"rand_like", "randn_like", "bernoulli", "uniform", "normal"}
ELEMENTWISE = """
    abs add addcdiv addcmul and bfloat16 bitwise_and bitwise_not bitwise_or celu clamp clamp_max
    clamp_min clip clone conj contiguous copy cos data detach div double elu empty_like eq erf exp
    expand_as expm1 fill float full_like ge gelu gt half hardsigmoid hardswish hardtanh imag invert
    isfinite isinf isnan le leaky_relu lerp log log1p log_sigmoid logical_and logical_not logical_or
    logsigmoid lt masked_fill maximum minimum mish mul multiply nan_to_num ne neg ones_like or polar
    pow radd rdiv real reciprocal relu relu6 rmul round rpow rsqrt rsub rtruediv selu sigmoid sign
    silu sin softplus softsign sqrt square sub tanh to true_divide type type_as where zero
    zeros_like
"""


@rule(*ELEMENTWISE.split(), *DROPOUTS, *RANDOM, graph.ENTER)
def _elementwise(node: TracedCall, splits: Splits) -> CallOnParts:
    return along(node, splits, ())


@rule(graph.WRITTEN)
def _written(node: TracedCall, splits: Splits) -> CallOnParts:
    if not all(value in splits for value in node.inputs):
        raise mixes(node)
    return CallOnParts([splits[node.inputs[0]]])


@rule("softmax", "log_softmax", "cumsum", "cumprod", "sort", "argsort", "gather")
def _second_is_dim(node: TracedCall, splits: Splits) -> CallOnParts:
    return along(node, splits, node.argument(1, "dim"))


@rule("flip")
def _flip(node: TracedCall, splits: Splits) -> CallOnParts:
    return along(node, splits, (node.args[1:], node.kwargs))


@rule("roll")
def _roll(node: TracedCall, splits: Splits) -> CallOnParts:
    return along(node, splits, node.argument(2, "dims"))


@rule("topk", "normalize")
def _third_is_dim(node: TracedCall, splits: Splits) -> CallOnParts:
    return along(node, splits, node.argument(2, "dim", -1 if node.name == "topk" else 1))


@rule("tril", "triu")
def _triangle(node: TracedCall, splits: Splits) -> CallOnParts:
    return along(node, splits, (-2, -1))


@rule("layer_norm", "rms_norm")
def _norm(node: TracedCall, splits: Splits) -> CallOnParts:
    count = len(flatten(node.argument(1, "normalized_shape")))
    return along(node, splits, list(range(-count, 0)))


@rule("pad")
def _pad(node: TracedCall, splits: Splits) -> CallOnParts:
    widths = flatten(node.argument(1, "pad"))
    return along(node, splits, [-1 - i // 2 for i, width in enumerate(widths) if width])


@rule("index_select")
def _index_select(node: TracedCall, splits: Splits) -> CallOnParts:
    return along(node, splits, node.argument(1, "dim"), node.inputs[:1])


@rule("glu")
def _glu(node: TracedCall, splits: Splits) -> CallOnParts:
    split, value = splits[node.inputs[0]], node.inputs[0]
    if node.argument(1, "dim", -1) % value.ndim != split.dim:
        return CallOnParts([split])
    size = value.shape[split.dim]
    gate, up = section_range(node, split, 0, size // 2), section_range(node, split, size // 2, size)
    if gate != up:
        raise mixes(node)
    return CallOnParts([gate])


@rule("sum", "mean", "amax", "amin", "logsumexp", "var", "std", "max", "min", "any", "all")
@rule("norm", "linalg_vector_norm", "linalg_norm")
def _reduction(node: TracedCall, splits: Splits) -> CallOnParts:
    dims = node.argument(2 if "norm" in node.name else 1, "dim", node.kwargs.get("axis"))
    if isinstance(dims, TracedTensor):
        return _elementwise(node, splits)
    if not flatten(dims) or not all(type(dim) is int for dim in flatten(dims)):
        raise mixes(node)
    value = node.inputs[0]
    if node.outputs[0].ndim == value.ndim:
        return along(node, splits, dims)
    reduced = {dim % value.ndim for dim in flatten(dims)}
    return reordered(node, splits, [dim for dim in range(value.ndim) if dim not in reduced])


@rule("matmul", "bmm", "mm", "baddbmm", "addmm")
def _matmul(node: TracedCall, splits: Splits) -> CallOnParts:
    roles = {"input": 0, "batch1": 1, "mat1": 1, "batch2": 2, "mat2": 2, "other": 2}
    named = [node.kwargs[key] for key in sorted(roles.keys() & node.kwargs, key=roles.__getitem__)]
    *added, left, right = [x for x in (*node.args, *named) if isinstance(x, TracedTensor)]
    if min(left.ndim, right.ndim) < 2:
        raise mixes(node)
    operands = [(value, from_the_end(value)) for value in added]
    operands.append((left, [*from_the_end(left)[:-1], "summed"]))
    operands.append((right, [*from_the_end(right)[:-2], "summed", -1]))
    return by_labels(node, splits, operands, from_the_end(node.outputs[0]))


@rule("linear", graph.LAYER)
def _linear(node: TracedCall, splits: Splits) -> CallOnParts:
    return along(node, splits, -1, node.inputs[:1])


@rule("einsum")
def _einsum(node: TracedCall, splits: Splits) -> CallOnParts:
    if not isinstance(node.args[0], str) or "->" not in node.args[0]:
        raise mixes(node)

    def labels(term: str, value: TracedTensor) -> list[Hashable]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - value.ndim, 0), *after]

    terms, out = node.args[0].replace(" ", "").split("->")
    operands = [(x, labels(term, x)) for term, x in zip(terms.split(","), node.inputs, strict=True)]
    return by_labels(node, splits, operands, labels(out, node.outputs[0]))


@rule(ATTENTION)
def _attention(node: TracedCall, splits: Splits) -> CallOnParts:
    query, key, value = (node.argument(*each) for each in enumerate(("query", "key", "value")))
    given = {(splits[x].dim - x.ndim, splits[x].parts) for x in node.inputs if x in splits}
    (dim, parts), *others = given
    if others or dim != -3:
        raise mixes(node)
    heads = SplitDim(query.ndim - 3, (query.shape[-3],), parts)
    if all(x in splits and x.shape[-3] == query.shape[-3] for x in node.inputs):
        return along(node, splits, (-2, -1))
    if any(len(splits[x].sections) > 1 for x in node.inputs if x in splits):
        raise mixes(node)
    whole = [x for x in node.inputs if x not in splits and x.ndim > 2]
    # A single head of keys and values may be repeated for another batch, such as a padded one.
    whole = [x for x in whole if x.shape[-3] > 1 or x is key or x is value]
    if query.shape[-3] % parts or min(key.ndim, value.ndim) < 3:
        raise uneven(node)
    return CallOnParts([heads], sliced={x: heads.at(x.ndim - 3) for x in whole})

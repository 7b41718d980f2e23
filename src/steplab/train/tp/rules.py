"""For each torch call, where a split dimension of its operands goes in its result.

Most rules label the dimensions as `einsum` does. A call can run on parts if the split dimension's
label is in its result. A call without a rule cannot.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import accumulate
from typing import Any

from steplab.train.tp import graph
from steplab.train.tp.graph import CannotSplit, TracedCall, TracedTensor, flatten
from steplab.train.tp.splits import CallOnParts, SplitDim, Splits

Rule = Callable[[TracedCall, Splits], CallOnParts]
Labels = Sequence[Hashable]

ATTENTION = "scaled_dot_product_attention"
_DROPOUTS = {"dropout", "alpha_dropout"}
_RANDOM = {"rand_like", "randn_like", "bernoulli", "uniform", "normal"}
_ELEMENTWISE = """
    abs add addcdiv addcmul and bfloat16 bitwise_and bitwise_not bitwise_or celu clamp clamp_max
    clamp_min clip clone conj contiguous copy cos data detach div double elu empty_like eq erf exp
    expand_as expm1 fill float full_like ge gelu gt half hardsigmoid hardswish hardtanh imag invert
    isfinite isinf isnan le leaky_relu lerp log log1p log_sigmoid logical_and logical_not logical_or
    logsigmoid lt masked_fill maximum minimum mish mul multiply nan_to_num ne neg ones_like or polar
    pow radd rdiv real reciprocal relu relu6 rmul round rpow rsqrt rsub rtruediv selu sigmoid sign
    silu sin softplus softsign sqrt square sub tanh to true_divide type type_as where zero
    zeros_like
"""
_RULES: dict[str, Rule] = {}


def call_on_parts(node: TracedCall, splits: Splits) -> CallOnParts:
    if node.name not in _RULES or not node.outputs or "out" in node.kwargs:
        raise CannotSplit("needs the whole tensor", node)
    call = _RULES[node.name](node, splits)
    first = node.inputs[0]
    if first.overwritten and first not in splits and node is first.consumers[-1]:
        raise CannotSplit("writes a split tensor into a whole one", node)
    return call


def is_random(node: TracedCall) -> bool:
    if node.name == ATTENTION:
        return bool(node.argument(4, "dropout_p", 0))
    if node.name in _DROPOUTS:
        return bool(node.argument(1, "p", 0.5) and node.argument(2, "training", True))
    return node.name in _RANDOM


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _mixes(node: TracedCall) -> CannotSplit:
    return CannotSplit("works across the split dimension", node)


def _uneven(node: TracedCall) -> CannotSplit:
    return CannotSplit("needs a dimension that does not divide over the ranks", node)


def _by_labels(
    node: TracedCall, splits: Splits, operands: Iterable[tuple[TracedTensor, Labels]], out: Labels
) -> CallOnParts:
    operands = list(operands)
    found = {(labels[splits[x].dim], splits[x].at(0)) for x, labels in operands if x in splits}
    labelled = {value for value, _ in operands}
    if len(found) != 1 or any(x in splits and x not in labelled for x in node.inputs):
        raise _mixes(node)
    ((label, split),) = found
    if label is None or label not in out:
        raise _mixes(node)
    sliced = {}
    for value, labels in operands:
        if label in labels and value.shape[dim := labels.index(label)] > 1:
            if labels.count(label) > 1 or value.shape[dim] != sum(split.sections):
                raise _mixes(node)
            if value not in splits:
                sliced[value] = split.at(dim)
    return CallOnParts([split.at(out.index(label))] * len(node.outputs), sliced=sliced)


def _from_the_end(value: TracedTensor) -> list[Hashable]:
    return list(range(-value.ndim, 0))


def _along(
    node: TracedCall, splits: Splits, dims: Any, operands: Sequence[TracedTensor] | None = None
) -> CallOnParts:
    """A call that broadcasts its operands, and works across `dims` only."""
    operands = operands or node.inputs
    ndim, out = operands[0].ndim, _from_the_end(node.outputs[0])
    if not all(isinstance(dim, int) for dim in flatten(dims)):
        raise _mixes(node)
    crossed = {dim % ndim - ndim for dim in flatten(dims)}
    kept = [None if label in crossed else label for label in out]
    return _by_labels(node, splits, ((x, _from_the_end(x)) for x in operands), kept)


@_rule(*_ELEMENTWISE.split(), *_DROPOUTS, *_RANDOM, graph.ENTER)
def _elementwise(node: TracedCall, splits: Splits) -> CallOnParts:
    return _along(node, splits, ())


@_rule(graph.WRITTEN)
def _written(node: TracedCall, splits: Splits) -> CallOnParts:
    if not all(value in splits for value in node.inputs):
        raise _mixes(node)
    return CallOnParts([splits[node.inputs[0]]])


@_rule("softmax", "log_softmax", "cumsum", "cumprod", "sort", "argsort", "gather")
def _second_is_dim(node: TracedCall, splits: Splits) -> CallOnParts:
    return _along(node, splits, node.argument(1, "dim"))


@_rule("flip")
def _flip(node: TracedCall, splits: Splits) -> CallOnParts:
    return _along(node, splits, (node.args[1:], node.kwargs))


@_rule("roll")
def _roll(node: TracedCall, splits: Splits) -> CallOnParts:
    return _along(node, splits, node.argument(2, "dims"))


@_rule("topk", "normalize")
def _third_is_dim(node: TracedCall, splits: Splits) -> CallOnParts:
    return _along(node, splits, node.argument(2, "dim", -1 if node.name == "topk" else 1))


@_rule("tril", "triu")
def _triangle(node: TracedCall, splits: Splits) -> CallOnParts:
    return _along(node, splits, (-2, -1))


@_rule("layer_norm", "rms_norm")
def _norm(node: TracedCall, splits: Splits) -> CallOnParts:
    count = len(flatten(node.argument(1, "normalized_shape")))
    return _along(node, splits, list(range(-count, 0)))


@_rule("pad")
def _pad(node: TracedCall, splits: Splits) -> CallOnParts:
    widths = flatten(node.argument(1, "pad"))
    return _along(node, splits, [-1 - i // 2 for i, width in enumerate(widths) if width])


@_rule("index_select")
def _index_select(node: TracedCall, splits: Splits) -> CallOnParts:
    return _along(node, splits, node.argument(1, "dim"), node.inputs[:1])


@_rule("glu")
def _glu(node: TracedCall, splits: Splits) -> CallOnParts:
    split, value = splits[node.inputs[0]], node.inputs[0]
    if node.argument(1, "dim", -1) % value.ndim != split.dim:
        return CallOnParts([split])
    size = value.shape[split.dim]
    gate, up = _part(node, split, 0, size // 2), _part(node, split, size // 2, size)
    if gate != up:
        raise _mixes(node)
    return CallOnParts([gate])


@_rule("sum", "mean", "amax", "amin", "logsumexp", "var", "std", "max", "min", "any", "all")
@_rule("norm", "linalg_vector_norm", "linalg_norm")
def _reduction(node: TracedCall, splits: Splits) -> CallOnParts:
    dims = node.argument(2 if "norm" in node.name else 1, "dim", node.kwargs.get("axis"))
    if isinstance(dims, TracedTensor):
        return _elementwise(node, splits)
    if not flatten(dims) or not all(type(dim) is int for dim in flatten(dims)):
        raise _mixes(node)
    value = node.inputs[0]
    if node.outputs[0].ndim == value.ndim:
        return _along(node, splits, dims)
    reduced = {dim % value.ndim for dim in flatten(dims)}
    return _reordered(node, splits, [dim for dim in range(value.ndim) if dim not in reduced])


def _reordered(node: TracedCall, splits: Splits, order: Labels) -> CallOnParts:
    return _by_labels(node, splits, [(node.inputs[0], list(range(node.inputs[0].ndim)))], order)


@_rule("transpose", "swapaxes", "t", "mT", "permute", "T", "movedim", "moveaxis")
def _permutation(node: TracedCall, splits: Splits) -> CallOnParts:
    ndim = node.inputs[0].ndim
    order = list(range(ndim))
    dims = [dim % ndim for dim in flatten((node.args, node.kwargs)) if isinstance(dim, int)]
    if node.name in ("permute", "T", "t"):
        order = dims or order[::-1]
    elif len(dims) > 2:
        raise _mixes(node)
    elif node.name.startswith("move"):
        order.insert(dims[1], order.pop(dims[0]))
    else:
        first, second = dims or (-2, -1)
        order[first], order[second] = order[second], order[first]
    return _reordered(node, splits, order)


@_rule("unbind", "select")
def _without_dim(node: TracedCall, splits: Splits) -> CallOnParts:
    ndim = node.inputs[0].ndim
    dropped = node.argument(1, "dim", 0) % ndim
    return _reordered(node, splits, [dim for dim in range(ndim) if dim != dropped])


@_rule("view_as_complex", "view_as_real")
def _complex_view(node: TracedCall, splits: Splits) -> CallOnParts:
    return _reordered(node, splits, list(range(node.outputs[0].ndim)))


@_rule("stack")
def _stack(node: TracedCall, splits: Splits) -> CallOnParts:
    labels = _from_the_end(node.inputs[0])
    out = labels.copy()
    out.insert(node.argument(1, "dim", 0) % (len(labels) + 1), None)
    return _by_labels(node, splits, ((value, labels) for value in node.inputs), out)


@_rule("cat", "concat", "concatenate")
def _cat(node: TracedCall, splits: Splits) -> CallOnParts:
    operands = [value for value in node.inputs if value.shape != (0,)]
    dim = node.argument(1, "dim", node.kwargs.get("axis", 0)) % operands[0].ndim
    if all(value in splits and splits[value].dim == dim for value in operands):
        sections = tuple(size for value in operands for size in splits[value].sections)
        return CallOnParts([SplitDim(dim, sections, splits[operands[0]].parts)])
    return _along(node, splits, dim, operands)


@_rule("matmul", "bmm", "mm", "baddbmm", "addmm")
def _matmul(node: TracedCall, splits: Splits) -> CallOnParts:
    roles = {"input": 0, "batch1": 1, "mat1": 1, "batch2": 2, "mat2": 2, "other": 2}
    named = [node.kwargs[key] for key in sorted(roles.keys() & node.kwargs, key=roles.__getitem__)]
    *added, left, right = [x for x in (*node.args, *named) if isinstance(x, TracedTensor)]
    if min(left.ndim, right.ndim) < 2:
        raise _mixes(node)
    operands = [(value, _from_the_end(value)) for value in added]
    operands.append((left, [*_from_the_end(left)[:-1], "summed"]))
    operands.append((right, [*_from_the_end(right)[:-2], "summed", -1]))
    return _by_labels(node, splits, operands, _from_the_end(node.outputs[0]))


@_rule("linear", graph.LAYER)
def _linear(node: TracedCall, splits: Splits) -> CallOnParts:
    return _along(node, splits, -1, node.inputs[:1])


@_rule("einsum")
def _einsum(node: TracedCall, splits: Splits) -> CallOnParts:
    if not isinstance(node.args[0], str) or "->" not in node.args[0]:
        raise _mixes(node)

    def labels(term: str, value: TracedTensor) -> list[Hashable]:
        before, _, after = term.partition("...")
        return [*before, *range(len(before) + len(after) - value.ndim, 0), *after]

    terms, out = node.args[0].replace(" ", "").split("->")
    operands = [(x, labels(term, x)) for term, x in zip(terms.split(","), node.inputs, strict=True)]
    return _by_labels(node, splits, operands, labels(out, node.outputs[0]))


@_rule(ATTENTION)
def _attention(node: TracedCall, splits: Splits) -> CallOnParts:
    query, key, value = (node.argument(*each) for each in enumerate(("query", "key", "value")))
    given = {(splits[x].dim - x.ndim, splits[x].parts) for x in node.inputs if x in splits}
    (dim, parts), *others = given
    if others or dim != -3:
        raise _mixes(node)
    heads = SplitDim(query.ndim - 3, (query.shape[-3],), parts)
    if all(x in splits and x.shape[-3] == query.shape[-3] for x in node.inputs):
        return _along(node, splits, (-2, -1))
    if any(len(splits[x].sections) > 1 for x in node.inputs if x in splits):
        raise _mixes(node)
    whole = [x for x in node.inputs if x not in splits and x.ndim > 2 and x.shape[-3] > 1]
    if query.shape[-3] % parts or min(key.ndim, value.ndim) < 3:
        raise _uneven(node)
    return CallOnParts([heads], sliced={x: heads.at(x.ndim - 3) for x in whole})


@_rule("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "view_as", "reshape_as")
def _view(node: TracedCall, splits: Splits) -> CallOnParts:
    old, new = node.inputs[0].shape, node.outputs[0].shape
    split = splits[node.inputs[0]]
    inner = math.prod(old[split.dim + 1 :])
    period = [size * inner for size in _shortest_period(split.sections)]
    for dim in range(len(new)) if math.prod(old) == math.prod(new) else ():
        inner = math.prod(new[dim + 1 :])
        repeats, rest = divmod(new[dim] * inner, sum(period))
        if not rest and not any(size % (split.parts * inner) for size in period):
            result = SplitDim(dim, tuple(size // inner for size in period) * repeats, split.parts)
            return CallOnParts([result], _size_of_view(node, dim))
    raise _uneven(node)


def _shortest_period(sections: tuple[int, ...]) -> tuple[int, ...]:
    count = len(sections)
    lengths = (length for length in range(1, count + 1) if count % length == 0)
    return next(sections[:n] for n in lengths if sections[:n] * (count // n) == sections)


def _size_of_view(node: TracedCall, dim: int) -> tuple[int, ...]:
    leaves = flatten((node.args, node.kwargs))
    if node.name == "unflatten":
        first = node.argument(1, "dim") % node.inputs[0].ndim
        places = [2 + dim - first] if 0 <= dim - first < len(leaves) - 2 else []
    else:
        places = [1 + dim] if node.name in ("view", "reshape") and len(leaves) > 1 + dim else []
    return tuple(place for place in places if leaves[place] != -1)


@_rule("expand", "broadcast_to", "repeat")
def _expand(node: TracedCall, splits: Splits) -> CallOnParts:
    value, out = node.inputs[0], node.outputs[0]
    split = splits[value]
    dim = split.dim + out.ndim - value.ndim
    times = out.shape[dim] // value.shape[split.dim]
    names_size = node.name != "repeat" and flatten((node.args, node.kwargs))[1 + dim] != -1
    return CallOnParts(
        [SplitDim(dim, split.sections * times, split.parts)], (1 + dim,) * names_size
    )


@_rule("repeat_interleave")
def _repeat_interleave(node: TracedCall, splits: Splits) -> CallOnParts:
    times, dim = node.argument(1, "repeats"), node.argument(2, "dim")
    if not isinstance(times, int) or dim is None:
        raise _mixes(node)
    split = splits[node.inputs[0]]
    times = times if dim % node.inputs[0].ndim == split.dim else 1
    sections = tuple(size * times for size in split.sections)
    return CallOnParts([SplitDim(split.dim, sections, split.parts)])


def _part(node: TracedCall, split: SplitDim, start: int, stop: int) -> SplitDim:
    """A range of the split dimension, which must consist of whole sections."""
    bounds = [0, *accumulate(split.sections)]
    if start not in bounds or stop not in bounds or start >= stop:
        raise _mixes(node)
    sections = split.sections[bounds.index(start) : bounds.index(stop)]
    return SplitDim(split.dim, sections, split.parts)


@_rule("split", "chunk", "split_with_sizes", "tensor_split", "narrow")
def _pieces(node: TracedCall, splits: Splits) -> CallOnParts:
    value = node.inputs[0]
    if len(node.inputs) > 1:
        raise _mixes(node)
    split, is_narrow = splits[value], node.name == "narrow"
    if node.argument(1 if is_narrow else 2, "dim", 0) % value.ndim != split.dim:
        return CallOnParts([split] * len(node.outputs))
    start = node.argument(2, "start") % value.shape[split.dim] if is_narrow else 0
    bounds = list(accumulate((out.shape[split.dim] for out in node.outputs), initial=start))
    outputs = [_part(node, split, *bounds[i : i + 2]) for i in range(len(node.outputs))]
    if is_narrow:
        return CallOnParts(list(outputs), (2, 3))
    sizes = node.args[1] if len(node.args) > 1 else next(iter(node.kwargs.values()))
    is_count = node.name in ("chunk", "tensor_split") and isinstance(sizes, int)
    return CallOnParts(list(outputs), () if is_count else tuple(range(1, 1 + len(flatten(sizes)))))


@_rule("getitem")
def _getitem(node: TracedCall, splits: Splits) -> CallOnParts:
    value, index = node.args
    items = list(index) if isinstance(index, tuple) else [index]
    lists = [item for item in items if isinstance(item, list | TracedTensor)]
    if value not in splits or any(x in splits for x in node.inputs[1:]) or len(lists) > 1:
        raise _mixes(node)
    split, dim, out, leaf = splits[value], 0, 0, 1
    named = sum(item is not None and item is not Ellipsis for item in items)
    for item in items:
        if item is Ellipsis:
            if dim + value.ndim - named > split.dim:
                break
            dim, out = dim + value.ndim - named, out + value.ndim - named
        elif item is None:
            out += 1
        elif dim == split.dim and isinstance(item, slice):
            return _slice(node, split, item, out, leaf)
        elif dim == split.dim or not isinstance(item, slice | int):
            raise _mixes(node)
        else:
            dim, out = dim + 1, out + isinstance(item, slice)
        leaf += len(flatten(item))
    if lists:  # indexing by a tensor may move dimensions
        raise _mixes(node)
    return CallOnParts([split.at(out + split.dim - dim)])


def _slice(node: TracedCall, split: SplitDim, item: slice, dim: int, leaf: int) -> CallOnParts:
    if len(node.inputs) > 1:
        raise _mixes(node)
    size = sum(split.sections)
    start, stop, step = item.indices(size)
    if step == 1:
        scaled = [leaf + i for i, bound in enumerate((item.start, item.stop)) if bound]
        return CallOnParts([_part(node, split, start, stop).at(dim)], tuple(scaled))
    if start >= step or item.stop or any(each % (step * split.parts) for each in split.sections):
        raise _mixes(node)
    return CallOnParts([SplitDim(dim, tuple(each // step for each in split.sections), split.parts)])


@_rule("setitem")
def _setitem(node: TracedCall, splits: Splits) -> CallOnParts:
    """Only with slices, which must span the split dimension."""
    target, index, _ = node.args
    items = list(index) if isinstance(index, tuple) else [index]
    if Ellipsis in items:
        at = items.index(Ellipsis)
        items[at : at + 1] = [slice(None)] * (target.ndim - len(items) + 1)
    if not all(isinstance(item, slice) for item in items):
        raise _mixes(node)
    return _along(node, splits, [dim for dim, item in enumerate(items) if item != slice(None)])

"""The calls that move elements: views, permutations, joins, cuts and indexing."""

import math
from itertools import accumulate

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


@rule("transpose", "swapaxes", "t", "mT", "permute", "T", "movedim", "moveaxis")
def _permutation(node: TracedCall, splits: Splits) -> CallOnParts:
    ndim = node.inputs[0].ndim
    order = list(range(ndim))
    dims = [dim % ndim for dim in flatten((node.args, node.kwargs)) if isinstance(dim, int)]
    if node.name in ("permute", "T", "t"):
        order = dims or order[::-1]
    elif len(dims) > 2:
        raise mixes(node)
    elif node.name.startswith("move"):
        order.insert(dims[1], order.pop(dims[0]))
    else:
        first, second = dims or (-2, -1)
        order[first], order[second] = order[second], order[first]
    return reordered(node, splits, order)


@rule("unbind", "select")
def _without_dim(node: TracedCall, splits: Splits) -> CallOnParts:
    ndim = node.inputs[0].ndim
    dropped = node.argument(1, "dim", 0) % ndim
    return reordered(node, splits, [dim for dim in range(ndim) if dim != dropped])


@rule("view_as_complex", "view_as_real")
def _complex_view(node: TracedCall, splits: Splits) -> CallOnParts:
    return reordered(node, splits, list(range(node.outputs[0].ndim)))


@rule("stack")
def _stack(node: TracedCall, splits: Splits) -> CallOnParts:
    labels = from_the_end(node.inputs[0])
    out = labels.copy()
    out.insert(node.argument(1, "dim", 0) % (len(labels) + 1), None)
    return by_labels(node, splits, ((value, labels) for value in node.inputs), out)


@rule("cat", "concat", "concatenate")
def _cat(node: TracedCall, splits: Splits) -> CallOnParts:
    operands = [value for value in node.inputs if value.shape != (0,)]
    dim = node.argument(1, "dim", node.kwargs.get("axis", 0)) % operands[0].ndim
    if all(value in splits and splits[value].dim == dim for value in operands):
        sections = tuple(size for value in operands for size in splits[value].sections)
        return CallOnParts([SplitDim(dim, sections, splits[operands[0]].parts)])
    return along(node, splits, dim, operands)


@rule("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze")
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
    raise uneven(node)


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


@rule("expand", "broadcast_to", "repeat")
def _expand(node: TracedCall, splits: Splits) -> CallOnParts:
    value, out = node.inputs[0], node.outputs[0]
    split = splits[value]
    dim = split.dim + out.ndim - value.ndim
    times = out.shape[dim] // value.shape[split.dim]
    names_size = node.name != "repeat" and flatten((node.args, node.kwargs))[1 + dim] != -1
    return CallOnParts(
        [SplitDim(dim, split.sections * times, split.parts)], (1 + dim,) * names_size
    )


@rule("repeat_interleave")
def _repeat_interleave(node: TracedCall, splits: Splits) -> CallOnParts:
    times, dim = node.argument(1, "repeats"), node.argument(2, "dim")
    if not isinstance(times, int) or dim is None:
        raise mixes(node)
    split = splits[node.inputs[0]]
    times = times if dim % node.inputs[0].ndim == split.dim else 1
    sections = tuple(size * times for size in split.sections)
    return CallOnParts([SplitDim(split.dim, sections, split.parts)])


@rule("split", "chunk", "split_with_sizes", "tensor_split", "narrow")
def _pieces(node: TracedCall, splits: Splits) -> CallOnParts:
    value = node.inputs[0]
    if len(node.inputs) > 1:
        raise mixes(node)
    split, is_narrow = splits[value], node.name == "narrow"
    if node.argument(1 if is_narrow else 2, "dim", 0) % value.ndim != split.dim:
        return CallOnParts([split] * len(node.outputs))
    start = node.argument(2, "start") % value.shape[split.dim] if is_narrow else 0
    bounds = list(accumulate((out.shape[split.dim] for out in node.outputs), initial=start))
    outputs = [section_range(node, split, *bounds[i : i + 2]) for i in range(len(node.outputs))]
    if is_narrow:
        return CallOnParts(list(outputs), (2, 3))
    sizes = node.args[1] if len(node.args) > 1 else next(iter(node.kwargs.values()))
    is_count = node.name in ("chunk", "tensor_split") and isinstance(sizes, int)
    return CallOnParts(list(outputs), () if is_count else tuple(range(1, 1 + len(flatten(sizes)))))


@rule("getitem")
def _getitem(node: TracedCall, splits: Splits) -> CallOnParts:
    value, index = node.args
    items = list(index) if isinstance(index, tuple) else [index]
    lists = [item for item in items if isinstance(item, list | TracedTensor)]
    if value not in splits or any(x in splits for x in node.inputs[1:]) or len(lists) > 1:
        raise mixes(node)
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
            raise mixes(node)
        else:
            dim, out = dim + 1, out + isinstance(item, slice)
        leaf += len(flatten(item))
    if lists:  # indexing by a tensor may move dimensions
        raise mixes(node)
    return CallOnParts([split.at(out + split.dim - dim)])


def _slice(node: TracedCall, split: SplitDim, item: slice, dim: int, leaf: int) -> CallOnParts:
    if len(node.inputs) > 1:
        raise mixes(node)
    size = sum(split.sections)
    start, stop, step = item.indices(size)
    if step == 1:
        scaled = [leaf + i for i, bound in enumerate((item.start, item.stop)) if bound]
        return CallOnParts([section_range(node, split, start, stop).at(dim)], tuple(scaled))
    if start >= step or item.stop or any(each % (step * split.parts) for each in split.sections):
        raise mixes(node)
    return CallOnParts([SplitDim(dim, tuple(each // step for each in split.sections), split.parts)])


@rule("setitem")
def _setitem(node: TracedCall, splits: Splits) -> CallOnParts:
    """Only with slices, which must span the split dimension."""
    target, index, _ = node.args
    items = list(index) if isinstance(index, tuple) else [index]
    if Ellipsis in items:
        at = items.index(Ellipsis)
        items[at : at + 1] = [slice(None)] * (target.ndim - len(items) + 1)
    if not all(isinstance(item, slice) for item in items):
        raise mixes(node)
    return along(node, splits, [dim for dim, item in enumerate(items) if item != slice(None)])

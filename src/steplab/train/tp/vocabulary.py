"""Finds the embeddings and output heads that can be split by vocabulary."""

from torch import nn

from steplab.train.tp.graph import ENTER, LAYER, CannotSplit, PassGraph, TracedCall, TracedTensor
from steplab.train.tp.layers import SplittableModules, is_plain_weight
from steplab.train.tp.logits import KEEPS_SPLIT
from steplab.train.tp.rules import call_on_parts
from steplab.train.tp.splits import CallOnParts, SplitDim, Splits, propagate


def table_users(
    model: nn.Module, modules: SplittableModules, weight: TracedTensor
) -> tuple[list[str], list[str]]:
    """The embeddings and the linear layers that share a weight. Raises CannotSplit if anything
    else uses it."""
    assert weight.parameter is not None
    parameter = model.get_parameter(weight.parameter)
    owners = [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Embedding) and module.weight is parameter
    ]
    heads = []
    for node in weight.consumers:
        if node.name == LAYER and modules.linear[node.target] == 0:
            biases = [value for value in node.inputs if value.parameter and value is not weight]
            if any(user.target != node.target for bias in biases for user in bias.consumers):
                raise CannotSplit("shares its bias", node)
            heads.append(node.target)
        elif not (_is_plain_lookup(node) and node.module in owners):
            raise CannotSplit("uses the whole weight", node)
    if not is_plain_weight(parameter):
        raise CannotSplit("its weight is quantized or has a hook")
    return owners, list(dict.fromkeys(heads))


def _is_plain_lookup(node: TracedCall) -> bool:
    options = (node.argument(3, "max_norm"), node.argument(5, "scale_grad_by_freq"))
    return node.name == "embedding" and not any(options) and not node.argument(6, "sparse")


def vocabulary_weights(graph: PassGraph) -> list[TracedTensor]:
    """The weights of the last layers that score as many classes as some table has rows, and those
    tables. Without such a layer, the largest table."""
    tables = [
        value
        for value in graph.parameters.values()
        if any(node.name == "embedding" for node in value.consumers)
    ]
    sizes = {table.shape[0] for table in tables}
    heads = [
        weight
        for calls in graph.calls.values()
        for weight in calls[0].inputs
        if weight.parameter and weight.ndim == 2 and weight.shape[0] in sizes
        if calls[0].name == LAYER and not _reaches_a_layer(calls[-1], graph)
    ]
    largest = max(sizes, default=0)
    # A classifier may have as few classes as a table of token types has rows.
    heads = [
        head for head in heads if head in tables or head.shape[0] >= min(largest, head.shape[1])
    ]
    wanted = {head.shape[0] for head in heads} or {largest}
    return list(dict.fromkeys([table for table in tables if table.shape[0] in wanted] + heads))


def _reaches_a_layer(node: TracedCall, graph: PassGraph) -> bool:
    reached = set(node.outputs)
    for later in graph.nodes[node.index + 1 :]:
        if not reached.isdisjoint(later.inputs):
            if later.target:
                return True
            reached.update(later.outputs)
    return False


def require_only_cross_entropy(calls: list[TracedCall]) -> None:
    """Raises CannotSplit at the first call on this layer's output that needs all its classes."""

    def rule(node: TracedCall, splits: Splits) -> CallOnParts:
        if node.name == "cross_entropy":
            logits, labels = node.argument(0, "input"), node.argument(1, "target")
            by_class = logits in splits and splits[logits].dim == 1 and labels.ndim < logits.ndim
            if by_class and node.argument(2, "weight") is None:
                return CallOnParts([None])
        elif node.name in KEEPS_SPLIT and node.name == "getitem" and len(node.inputs) > 1:
            (logits, index), split = node.args, splits.get(node.args[0])
            if split and isinstance(index, TracedTensor) and split.dim == logits.ndim - 1:
                return CallOnParts([split.at(node.outputs[0].ndim - 1)])
        elif node.name in {*KEEPS_SPLIT, ENTER} and len(node.inputs) == 1:
            return call_on_parts(node, splits)
        raise CannotSplit("needs all classes", node)

    outputs = [value for node in calls for value in node.outputs]
    spread = propagate({x: SplitDim(x.ndim - 1, x.shape[-1:], x.shape[-1]) for x in outputs}, rule)
    if not any(node.name == "cross_entropy" for node in spread.calls):
        raise CannotSplit("they do not reach cross_entropy")

"""For each torch call, where a split dimension of its operands goes in its result.

Most rules label the dimensions as `einsum` does. A call can run on parts if the split dimension's
label is in its result. A call without a rule cannot.
"""

from steplab.train.tp.graph import CannotSplit, TracedCall
from steplab.train.tp.rules import shapes  # noqa: F401  (it registers its rules)
from steplab.train.tp.rules.arithmetic import ATTENTION, DROPOUTS, RANDOM
from steplab.train.tp.rules.table import RULES
from steplab.train.tp.splits import CallOnParts, Splits


def call_on_parts(node: TracedCall, splits: Splits) -> CallOnParts:
    if node.name not in RULES or not node.outputs or "out" in node.kwargs:
        raise CannotSplit("needs the whole tensor", node)
    call = RULES[node.name](node, splits)
    first = node.inputs[0]
    if first.overwritten and first not in splits and node is first.consumers[-1]:
        raise CannotSplit("writes a split tensor into a whole one", node)
    return call


def is_random(node: TracedCall) -> bool:
    if node.name == ATTENTION:
        return bool(node.argument(4, "dropout_p", 0))
    if node.name in DROPOUTS:
        return bool(node.argument(1, "p", 0.5) and node.argument(2, "training", True))
    return node.name in RANDOM

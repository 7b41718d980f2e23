"""`shard` zero2, fsdp and hsdp, on `fully_shard`: each replica keeps a slice of every weight.

A block's weights are gathered for its forward pass, and under fsdp and hsdp again for its backward
pass. The other weights are gathered for a whole micro-batch. Most models get `fully_shard` on their
own blocks, as in a hand-written loop. Those that it would hang on or train wrongly get it on proxy
modules, which costs a small all-reduce before each block. The parts are in `sharding/`.
"""

from steplab.train.parallel import fsdp_layout
from steplab.train.parallel.data_parallel import replicate
from steplab.train.parallel.layout import LayoutInputs
from steplab.train.parallel.replicas import ModelWithLoss, Replicas
from steplab.train.parallel.sharding.choice import ShardingChoice, choose
from steplab.train.parallel.sharding.policy import SHARDED_OVER
from steplab.train.parallel.sharding.proxies import ProxyFsdp
from steplab.train.parallel.sharding.stock import StockFsdp


class Sharding:
    """Made from the unsplit model, which it only inspects, with `recompute` paused."""

    def __init__(self, inputs: LayoutInputs) -> None:
        self._inputs = inputs
        self._alone = inputs.rank_tensors.mesh.width(*SHARDED_OVER) == 1
        by_block = inputs.setup.pp == 1 and not self._alone
        self._choice = choose(inputs) if by_block else ShardingChoice()

    def apply(self, objective: ModelWithLoss) -> Replicas:
        """Shards the model, once the other layouts have split it."""
        inputs, choice = self._inputs, self._choice
        setup, rank_tensors, notes = inputs.setup, inputs.rank_tensors, inputs.report.notes
        if self._alone:
            notes.append("With a shard_size of 1, hsdp shards nothing, and runs as shard none.")
            rank_tensors.move_unsharded(inputs.place.device)
            return replicate(objective, setup, rank_tensors, ())
        places = fsdp_layout.shardable(rank_tensors)
        if setup.pp > 1:
            return ProxyFsdp(objective, inputs, places, {})
        if setup.precision.startswith("amp-") and setup.compile != "none" and not setup.recompute:
            notes.append(
                "Compiled blocks may keep their 16-bit weights until the backward pass, which FSDP "
                "cannot free. With recompute or mixed-bf16 they do not."
            )
        blocks = {
            block: kept
            for block, names in fsdp_layout.own_parameters(objective.model, places).items()
            if (kept := [name for name in names if name not in choice.outside_blocks])
        }
        if choice.obstacle is None:
            return StockFsdp(objective, inputs, places, blocks)
        cost = (
            "agree on each block before they gather it" if blocks else "gather all weights at once"
        )
        notes.append(
            f"FSDP runs on proxy modules, and the replicas {cost}, because {choice.obstacle}."
        )
        return ProxyFsdp(objective, inputs, places, blocks)

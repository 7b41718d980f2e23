"""Keys of a setup that cannot be combined, whatever the model. No process starts for these."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from steplab.core.errors import Unsupported

if TYPE_CHECKING:
    from steplab.core.setup import Setup


def refuse_conflicts(setup: "Setup") -> None:
    """Raises Unsupported for the first conflict in a resolved setup."""
    for conflict in _conflicts(setup):
        raise Unsupported(conflict)


def _conflicts(setup: "Setup") -> Iterator[str]:
    dp, ep, sharing = setup.dp, setup.ep, setup.shard_size
    if dp % ep:
        yield (
            f"ep {ep} spreads the experts over {ep} of the dp replicas, so dp must be a multiple "
            f"of {ep}, not {dp}; try dp {ep}"
        )
    if sharing and dp % sharing:
        yield f"shard_size {sharing} must divide dp {dp}"
    if sharing and sharing % ep:
        yield f"under hsdp, ep {ep} must divide shard_size {sharing}"
    if setup.device == "cpu" and setup.attention_kernel in ("cudnn", "efficient"):
        yield (
            f"the {setup.attention_kernel} attention kernel exists only on CUDA devices; try "
            "attention_kernel flash or math"
        )
    if setup.freezing and setup.precision in ("mixed-bf16", "fp8", "fp8-rowwise"):
        yield (
            f"freezing turns the weights into constants, but {setup.precision} casts them in every "
            "step; turn freezing off, or try precision bf16"
        )
    if setup.freezing and (setup.tp * setup.cp * ep > 1 or setup.shards_weights):
        yield (
            "freezing turns the weights into constants, so they cannot be sharded; turn freezing "
            "off, or try shard none without tp, cp and ep"
        )
    if setup.sequence_parallel and setup.tp > 1 and setup.cp > 1:
        yield (
            "sequence_parallel and cp both split a sample's positions, which cannot be combined; "
            "leave sequence_parallel out"
        )

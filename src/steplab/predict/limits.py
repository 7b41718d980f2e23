"""The setups that the Trainer runs, but that `predict` and `plan` have no model of."""

from steplab.core.errors import Unsupported
from steplab.core.precisions import PRECISIONS
from steplab.core.setup import Setup


def refuse_unmodelled(setup: Setup) -> None:
    """Raises Unsupported, since the figures of a similar setup would be wrong."""
    unmodelled = {
        "tp": setup.tp > 1,
        "cp": setup.cp > 1,
        "ep": setup.ep > 1,
        "shard": setup.shard not in ("none", "fsdp"),
        "precision": PRECISIONS[setup.precision].mixed is not None,
        "recompute_policy": setup.recompute_policy != "full",
        "attention_kernel": setup.attention_kernel != "auto",
    }
    if named := [f"{key} {getattr(setup, key)}" for key, given in unmodelled.items() if given]:
        raise Unsupported(
            f"a step with {' and '.join(named)} cannot be predicted; measure it with bench"
        )

"""DDP's gradient buckets, as torch rebuilds them after the first step."""

from collections import defaultdict
from collections.abc import Sequence

from steplab.predict.recorded_step import RecordedParameter

_MIB = 2**20
_DEFAULT_MB = 25


def replicated(parameters: Sequence[RecordedParameter]) -> list[RecordedParameter]:
    """The parameters whose dense gradients the replicas average."""
    return [p for p in parameters if p.trained and not p.local and not p.sparse]


def form_buckets(
    parameters: Sequence[RecordedParameter], bucket_mb: float
) -> list[list[RecordedParameter]]:
    """The buckets, in the order in which they are sent.

    Gradients are added as they become ready, with separate buckets for each dtype. A bucket closes
    once it has reached its size. At the default size, the first bucket is smaller. An unused
    parameter is ready at once, since the Trainer gives it an empty gradient.
    """
    size = int(bucket_mb * _MIB)
    first = _MIB if bucket_mb == _DEFAULT_MB else size
    closed: list[list[RecordedParameter]] = []
    filling: dict[str, list[RecordedParameter]] = defaultdict(list)
    free_bytes: dict[str, int] = defaultdict(lambda: first)
    for parameter in sorted(replicated(parameters), key=lambda each: each.ready):
        filling[parameter.dtype].append(parameter)
        free_bytes[parameter.dtype] -= parameter.bytes
        if free_bytes[parameter.dtype] <= 0:
            closed.append(filling.pop(parameter.dtype))
            free_bytes[parameter.dtype] = size
    return closed + list(filling.values())

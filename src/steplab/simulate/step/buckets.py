"""DDP's buckets, as torch forms them after the first step."""

from collections import defaultdict
from collections.abc import Sequence

from steplab.spec.recording import Parameter

_MIB = 2**20
_DEFAULT_MB = 25


def replicated(parameters: Sequence[Parameter]) -> list[Parameter]:
    """Those whose dense gradients the replicas average."""
    return [p for p in parameters if p.trained and not p.local and not p.sparse]


def form_buckets(parameters: Sequence[Parameter], bucket_mb: float) -> list[list[Parameter]]:
    """In the order in which they are sent.

    Gradients are taken as they become ready, each format apart, and a bucket closes once it has
    reached its size. Only at the default size is the first one smaller. An unused parameter is
    ready at once, since the Trainer sends it an empty gradient.
    """
    size = int(bucket_mb * _MIB)
    first = _MIB if bucket_mb == _DEFAULT_MB else size
    closed: list[list[Parameter]] = []
    filling: dict[str, list[Parameter]] = defaultdict(list)
    room: dict[str, int] = defaultdict(lambda: first)
    for parameter in sorted(replicated(parameters), key=lambda each: each.ready):
        filling[parameter.dtype].append(parameter)
        room[parameter.dtype] -= parameter.bytes
        if room[parameter.dtype] <= 0:
            closed.append(filling.pop(parameter.dtype))
            room[parameter.dtype] = size
    return closed + list(filling.values())

"""Buckets of gradients that are all-reduced during the backward pass, for `DTensor` weights.

Torch's DDP takes only plain parameters, and one process group for all of them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from steplab.core.errors import Unsupported
from steplab.train.parallel import shards


class GradientBuckets:
    """Starts the buckets in one order on every rank, each once it and all before it are complete.

    `kind_of` is equal for weights that may share a bucket. `reduce` starts the all-reduce of a
    bucket's gradients, and returns what to wait for, if anything.
    """

    def __init__(
        self,
        weights: Sequence[Tensor],
        kind_of: Callable[[Tensor], Any],
        bucket_bytes: float,
        reduce: Callable[[list[Tensor]], Any],
    ) -> None:
        self._reduce = reduce
        self._buckets = list(_divide(weights[::-1], kind_of, bucket_bytes))
        self._numbers = {w: number for number, bucket in enumerate(self._buckets) for w in bucket}
        self._missing: list[set[Tensor]] = []
        self._started: list[Any] = []
        self._used: set[Tensor] = set()
        for weight in weights:
            weight.register_post_accumulate_grad_hook(self._note_gradient)

    def begin(self, closing: bool) -> None:
        """Call it before each micro-batch. Only a step's last one starts buckets."""
        self._missing = [set(bucket) for bucket in self._buckets] if closing else []
        self._started, self._used = [], set()

    def finish(self) -> set[Tensor]:
        """Reduces the rest, and waits. Returns the weights that had a gradient on this rank."""
        self._missing = []
        while len(self._started) < len(self._buckets):
            self._start_next()
        for work in filter(None, self._started):
            work.wait()
        self._started = []
        return self._used

    def _note_gradient(self, weight: Tensor) -> None:
        if not self._missing:
            return
        if self._numbers[weight] < len(self._started):
            raise Unsupported(
                "a weight got a second gradient after its first had been sent, as happens with "
                "several backward passes in one micro-batch; try allreduce single"
            )
        self._missing[self._numbers[weight]].discard(weight)
        while len(self._started) < len(self._buckets) and not self._missing[len(self._started)]:
            self._start_next()

    def _start_next(self) -> None:
        bucket = self._buckets[len(self._started)]
        self._used.update(weight for weight in bucket if weight.grad is not None)
        self._started.append(self._reduce(bucket))


def _divide(
    weights: Sequence[Tensor], kind_of: Callable[[Tensor], Any], bucket_bytes: float
) -> Iterator[list[Tensor]]:
    """Yields each bucket as it becomes full."""
    filling: dict[Any, tuple[list[Tensor], int]] = {}
    for weight in weights:
        bucket, size = filling.pop(kind := kind_of(weight), ([], 0))
        bucket.append(weight)
        size += weight.numel() * weight.element_size() // shards.shard_count(weight)
        if size >= bucket_bytes:
            yield bucket
        else:
            filling[kind] = bucket, size
    yield from (bucket for bucket, _ in filling.values())

"""The worker of `profile`: runs the same steps as `bench` does, under torch.profiler."""

import gzip
import json
import os
import re
import tempfile
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function

from steplab.bench import BenchWorker, PreparedRank
from steplab.core import secrets
from steplab.core.case import Case
from steplab.core.errors import CaseFailed
from steplab.run.worker.feeds import Feed
from steplab.train import phases

_JSON_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')
_CHUNK = 1 << 22


class ProfileWorker(BenchWorker):
    def prepare(self, case: Case, pickled: bytes | None, memory_limit: int | None) -> PreparedRank:
        prepared = super().prepare(case, pickled, memory_limit)
        self._case = case
        self._warmup: int | None = None
        return prepared

    def record_next(self, warmup: int, with_stack: bool) -> None:
        """Makes the next timed block a recorded one, after `warmup` steps under the profiler.

        Those steps absorb the profiler's start-up, and use up the batches that the DataLoader
        prefetched in the meantime.
        """
        self._warmup, self._with_stack = warmup, with_stack
        if self._feed.queued is not None:
            self._feed = _AnnotatedFeed(self._feed)

    def save(self, paths: list[str]) -> bytes | None:
        """Writes this rank's trace to `paths[rank]`.

        On another machine, which may not have that folder, it returns the trace instead.
        """
        path = Path(paths[self._trainer.rank])
        elsewhere = int(os.environ.get("GROUP_RANK", 0)) > 0
        try:
            with tempfile.TemporaryDirectory(dir=None if elsewhere else path.parent) as scratch:
                plain, packed = Path(scratch, path.stem), Path(scratch, path.name)
                self._profiler.export_chrome_trace(str(plain))
                _pack(plain, packed, secrets.known_secrets(self._case))
                if elsewhere:
                    return packed.read_bytes()
                packed.replace(path)
        except OSError as error:
            raise CaseFailed("error", f"cannot store the trace: {error.strerror}") from None
        return None

    def _time(self, count: int) -> tuple[list[float], list[float], list[Any], list[torch.Tensor]]:
        if self._warmup is None:
            return super()._time(count)
        on_gpu = [ProfilerActivity.CUDA] * (self._case.setup.device == "cuda")
        self._profiler = profile(
            activities=[ProfilerActivity.CPU, *on_gpu],
            record_shapes=True,
            with_stack=self._with_stack,
        )
        self._profiler.prepare_trace()
        with phases.marking():
            warmup_losses = super()._time(self._warmup)[3]
            if dist.is_initialized():
                dist.barrier()  # before recording, or this wait would look like a straggler
            self._profiler.start_trace()
            steps = [self._named_step(number) for number in range(1, count + 1)]
            self._profiler.stop_trace()
        self._warmup = None
        lengths, waits, fed, losses = ([step[part][0] for step in steps] for part in range(4))
        return list(accumulate(lengths)), waits, fed, [*warmup_losses, *losses]

    def _named_step(self, number: int) -> tuple[Any, ...]:
        with record_function(f"ProfilerStep#{number}"):
            return super()._time(1)


class _AnnotatedFeed(Feed):
    """Wraps a feed so that waiting for a batch shows in the trace as `steplab::data`."""

    def __init__(self, feed: Feed) -> None:
        self._feed, self.shapes = feed, feed.shapes

    def next(self) -> Any:
        before = self._feed.waited
        with phases.phase("data"):
            batch = self._feed.next()
        self.waited += self._feed.waited - before
        return batch


def _pack(plain: Path, packed: Path, known: Sequence[str]) -> None:
    """Gzips a trace. A workload's own annotations may quote a credential, which is left out."""
    forms = {form.encode() for value in known for form in (value, json.dumps(value)[1:-1])}
    with plain.open("rb") as source, gzip.open(packed, "wb", compresslevel=4) as target:
        while chunk := b"".join(source.readlines(_CHUNK)):
            for form in forms:
                chunk = _without(form, chunk) if form in chunk else chunk
            target.write(chunk)


def _without(secret: bytes, chunk: bytes) -> bytes:
    """Hides the secret in JSON strings only: a numeric password may also occur in a timestamp."""
    hidden = secrets.HIDDEN.encode()
    return _JSON_STRING.sub(lambda found: found[0].replace(secret, hidden), chunk)

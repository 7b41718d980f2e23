"""Supplies a timed step's micro-batches: synthetic ones made beforehand, or a real loader's."""

import statistics
import time
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import BatchSampler

from steplab.core.errors import InputError, Unsupported
from steplab.core.workload import Workload
from steplab.run.worker.reused_batches import ReusedBatches, copied_if_mutated
from steplab.train.batches import ignores_size, rows_of, shapes_of
from steplab.train.model import seed_replica
from steplab.train.rng import get_rng_state, rng_state_restored, set_rng_state
from steplab.train.trainer import Trainer

_DISTINCT = 4
_MOST_SKIPPED = 50


class Feed:
    queued: int | None = None
    """How many batches are read ahead. None without a loader."""
    ignores_size = False
    """Whether the workload's `batch(n)` returns the same size whatever `n` is."""
    waited = 0.0
    """Seconds spent waiting for the loader."""
    tokens: float | None = None
    """The mean number of tokens in a micro-batch since `begin`."""

    def __init__(self) -> None:
        self.shapes: set[tuple[Any, ...]] = set()
        """The distinct shapes that batches had: at least two of them, if they vary."""

    def begin(self) -> None:
        """Starts a block of steps."""

    def next(self) -> Any:
        raise NotImplementedError


class SyntheticFeed(Feed):
    """A few micro-batches, already on the device, so that making them is never timed."""

    def __init__(self, workload: Workload, trainer: Trainer, size: int) -> None:
        rng_state, count = get_rng_state(), min(trainer.setup.accum or 1, _DISTINCT)
        made = [workload.batch(size) for _ in range(count)]
        self.shapes = {shapes_of(batch) for batch in made}
        if workload.tokens:
            self.tokens = statistics.fmean(int(workload.tokens(batch)) for batch in made)
        self.ignores_size = ignores_size(workload.batch, size, made[0])

        def remake() -> list[Any]:
            with rng_state_restored():
                set_rng_state(rng_state)
                return [trainer.place(workload.batch(size)) for _ in range(count)]

        self._batches = ReusedBatches([trainer.place(batch) for batch in made], remake)

    def begin(self) -> None:
        self._batches.verify()

    def next(self) -> Any:
        return self._batches.next()


class LoaderFeed(Feed):
    """The workload's loader, epoch after epoch. Copying to the device is part of the step."""

    def __init__(self, workload: Workload, size: int, rng_state: Tensor | None = None) -> None:
        """With `rng_state`, the loader shuffles with its own RNG, unaffected by dropout."""
        super().__init__()
        self._rng_state = rng_state
        loader = _loader(workload, size)
        workers = getattr(loader, "num_workers", 0)
        self.queued = workers * (getattr(loader, "prefetch_factor", None) or 0)
        self._count = workload.tokens
        self._batches = _epochs(workload, loader, size)
        if getattr(loader, "batch_sampler", None) is None:  # else it collates new tensors
            self._batches = copied_if_mutated(self._batches)
        self.begin()

    def begin(self) -> None:
        self._counted, self._batches_counted = 0, 0

    def next(self) -> Any:
        start = time.perf_counter()
        batch = next(self._batches) if self._rng_state is None else self._next_with(self._rng_state)
        self.waited += time.perf_counter() - start
        if len(self.shapes) < 2:
            self.shapes.add(shapes_of(batch))
        if self._count:
            self._counted += int(self._count(batch))
            self._batches_counted += 1
            self.tokens = self._counted / self._batches_counted
        return batch

    def _next_with(self, rng_state: Tensor) -> Any:
        with rng_state_restored():
            set_rng_state(rng_state)
            batch, self._rng_state = next(self._batches), get_rng_state()
        return batch


def feed_for(workload: Workload, trainer: Trainer) -> Feed:
    """Each replica gets different data, and all ranks of one replica get the same."""
    size = trainer.setup.batch or workload.usual_batch
    with rng_state_restored():
        seed_replica(trainer.setup.seed, trainer.replica)
        if workload.loader is None:
            return SyntheticFeed(workload, trainer, size)
        return LoaderFeed(
            workload, size, get_rng_state() if trainer.setup.ranks_per_replica > 1 else None
        )


def _loader(workload: Workload, size: int) -> Iterable[Any]:
    loader = workload.loader(size) if callable(workload.loader) else workload.loader
    if not isinstance(loader, Iterable) and not hasattr(loader, "__getitem__"):
        raise InputError(f"Workload.loader gave {type(loader).__name__}, not a DataLoader")
    sampler = getattr(loader, "batch_sampler", None)
    if type(sampler) is BatchSampler:  # a DataLoader batches by this, and by nothing else
        sampler.batch_size, sampler.drop_last = size, True
    return loader  # type: ignore[return-value]


def _epochs(workload: Workload, loader: Iterable[Any], size: int) -> Iterator[Any]:
    """Full batches only: a short one would be timed as if it held `size` samples."""
    # Graphs and ragged lookups do not lay their samples along dimension 0.
    by_rows = all(rows_of(workload.batch(n)) == n for n in (size, size + 1))
    skipped = 0
    while True:
        used = False
        for batch in loader:
            if not by_rows or (found := rows_of(batch)) in (size, None):
                used, skipped = True, 0
                yield batch
            elif (skipped := skipped + 1) > _MOST_SKIPPED:
                raise _wrong_size(found, size)
        if not used:
            raise Unsupported(
                f"the loader gave no full batch of {size}; give it more data, lower batch, or, if "
                "it can be read only once, make it in a function: loader=lambda n: ..."
            )
        if isinstance(loader, Iterator):
            loader = _loader(workload, size)


def _wrong_size(found: int | None, size: int) -> Unsupported:
    return Unsupported(
        f"the loader gives batches of {found}, but batch is {size}; "
        "write loader=lambda n: DataLoader(..., batch_size=n)"
    )

"""Times transfers between ranks, and how ranks slow each other on shared cores and memory."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor

from steplab.train.meters import meter_for

Work = Callable[[], object]

_REPEATS_S = 0.03
_LEAST_REPEATS, _MOST_REPEATS = 3, 21


def transfer_seconds(kind: str, size: int, device: torch.device) -> float | None:
    """`size` is as in `HardwareCosts.collective`. None if the backend lacks this collective."""
    ranks = dist.get_world_size()
    whole = torch.zeros(max(1, size // 4 // ranks) * ranks, device=device)
    part = whole[: len(whole) // ranks].clone()
    works: dict[str, Work] = {
        "all_reduce": partial(dist.all_reduce, whole),
        "all_gather": partial(dist.all_gather_into_tensor, whole, part),
        "reduce_scatter": partial(dist.reduce_scatter_tensor, part, whole),
        "all_to_all": partial(dist.all_to_all_single, torch.empty_like(whole), whole),
        "broadcast": partial(dist.broadcast, whole, 0),
        "send": partial(_round_trip, whole),
    }
    try:
        works[kind]()
    except (RuntimeError, NotImplementedError) as error:
        if "support" not in str(error):
            raise
        return None
    repeats = round(_REPEATS_S / _slowest(works[kind], device))
    count = min(max(repeats, _LEAST_REPEATS), _MOST_REPEATS)
    seconds = statistics.median(_slowest(works[kind], device) for _ in range(count))
    return seconds / (2 if kind == "send" else 1)


def _round_trip(message: Tensor) -> None:
    if (rank := dist.get_rank()) < 2:
        for move in (dist.recv, dist.send) if rank else (dist.send, dist.recv):
            move(message, 1 - rank)


def slowdown(step: Work, device: torch.device, rounds: int) -> float:
    """The time of a step while all ranks compute, divided by its time while the others idle."""
    rank, ranks, ratios = dist.get_rank(), dist.get_world_size(), []
    step()
    for number in range(rounds):
        alone = _slowest(step if rank == number % ranks else lambda: None, device)
        ratios.append(_slowest(step, device) / alone)
    # A trimmed mean, because the ratios may form two clusters, between which a median would jump.
    return statistics.geometric_mean(sorted(ratios)[rounds // 5 : rounds - rounds // 5])


def contention(step: Work, device: torch.device, rounds: int) -> float:
    """How much an overlapping all-reduce lengthens a step, as a share of the all-reduce's time."""
    bucket = torch.zeros(2**22, device=device)
    reduce = partial(dist.all_reduce, bucket)
    reduce()
    count = max(1, round(_slowest(step, device) / _slowest(reduce, device) / 2))

    def reducing(beside: Work) -> None:
        started = [reduce(async_op=True) for _ in range(count)]
        beside()
        for each in started:
            each.wait()

    works = (step, partial(reducing, step), partial(reducing, lambda: None))
    rows = [[_slowest(work, device) for work in works] for _ in range(rounds // 2 + 1)]
    return max(0.0, statistics.median((both - plain) / alone for plain, both, alone in rows))


def _slowest(work: Work, device: torch.device) -> float:
    """The slowest rank's seconds. Every rank gets the same value, so all take the same branches."""
    meter = meter_for(device.type)
    dist.barrier()
    start = meter.now()
    work()
    seconds = torch.tensor([meter.now() - start], dtype=torch.float64, device=device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()

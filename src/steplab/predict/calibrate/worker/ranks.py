"""What ranks cost each other: transfers, and the cores and memory that they share."""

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
    """Of `size` bytes, as in `Costs.collective`. None where the backend lacks this kind."""
    ranks = dist.get_world_size()
    whole = torch.zeros(max(1, size // 4 // ranks) * ranks, device=device)
    part = whole[: len(whole) // ranks].clone()
    works: dict[str, Work] = {
        "all_reduce": partial(dist.all_reduce, whole),
        "all_gather": partial(dist.all_gather_into_tensor, whole, part),
        "reduce_scatter": partial(dist.reduce_scatter_tensor, part, whole),
        "all_to_all": partial(dist.all_to_all_single, torch.empty_like(whole), whole),
        "broadcast": partial(dist.broadcast, whole, 0),
        "send": partial(_there_and_back, whole),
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


def _there_and_back(message: Tensor) -> None:
    if (rank := dist.get_rank()) < 2:
        for move in (dist.recv, dist.send) if rank else (dist.send, dist.recv):
            move(message, 1 - rank)


def slowdown(step: Work, device: torch.device, turns: int) -> float:
    """The time until all ranks have taken a step, over that of one rank whose peers rest."""
    rank, ranks, ratios = dist.get_rank(), dist.get_world_size(), []
    step()
    for turn in range(turns):
        alone = _slowest(step if rank == turn % ranks else lambda: None, device)
        ratios.append(_slowest(step, device) / alone)
    # They may fall into two groups, between which a median would jump.
    return statistics.geometric_mean(sorted(ratios)[turns // 5 : turns - turns // 5])


def contention(step: Work, device: torch.device, turns: int) -> float:
    """By how much of its own time an all-reduce lengthens the step that it runs beside."""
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
    rows = [[_slowest(work, device) for work in works] for _ in range(turns // 2 + 1)]
    return max(0.0, statistics.median((both - plain) / alone for plain, both, alone in rows))


def _slowest(work: Work, device: torch.device) -> float:
    """All ranks start together, and get the same answer, so that they decide alike."""
    meter = meter_for(device.type)
    dist.barrier()
    start = meter.now()
    work()
    seconds = torch.tensor([meter.now() - start], dtype=torch.float64, device=device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()

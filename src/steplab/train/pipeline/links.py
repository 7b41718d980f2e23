"""Measures how ranks affect each other: the cost of a message, and of sharing CPU cores."""

import statistics

import msgspec
import torch
import torch.distributed as dist

from steplab.sim.costs import LinkCost, fit_link
from steplab.train.group import message_device
from steplab.train.meters import meter_for

_SIZES = (1 << 10, 1 << 16, 1 << 20, 1 << 23)
_TRIPS = 7


class RankInteraction(msgspec.Struct, frozen=True):
    link: LinkCost
    alone_speed: float
    """How much faster a rank computes while the others are idle."""


def measure_interaction(group: dist.ProcessGroup, device: torch.device) -> RankInteraction:
    """Call it on every rank, and use rank 0's result. It describes the pipeline's slowest link."""
    samples = []
    for size in _SIZES:
        times = [_one_way(group, first, size, device) for first in range(group.size() - 1)]
        slowest = torch.tensor(max(times), device=device)
        dist.all_reduce(slowest, dist.ReduceOp.MAX, group)
        samples.append((size, slowest.item()))
    return RankInteraction(fit_link(samples), _alone_speed() if device.type == "cpu" else 1.0)


def _one_way(group: dist.ProcessGroup, first: int, size: int, device: torch.device) -> float:
    """Seconds for a message between ranks `first` and `first + 1`: half of a round trip."""
    if group.rank() not in (first, first + 1):
        return 0.0
    peer, leads = 2 * first + 1 - group.rank(), group.rank() == first
    message, meter = torch.zeros(size, dtype=torch.uint8, device=device), meter_for(device.type)
    comm_device, times = message_device(device, group), []
    for _ in range(_TRIPS):
        start = meter.now()
        for sends in (leads, not leads):
            if sends:
                dist.send(message.to(comm_device), group=group, group_dst=peer)
            else:
                arriving = (
                    message
                    if comm_device == device
                    else torch.empty_like(message, device=comm_device)
                )
                dist.recv(arriving, group=group, group_src=peer)
                message = arriving.to(device)
        times.append((meter.now() - start) / 2)
    return statistics.median(times[1:])


def _alone_speed() -> float:
    matrix, meter = torch.ones(384, 384), meter_for("cpu")
    times: dict[bool, list[float]] = {True: [], False: []}
    for alone in (True, False) * 5:
        dist.barrier()
        if not alone or dist.get_rank() == 0:
            start = meter.now()
            for _ in range(8):
                (matrix @ matrix).relu_()
            times[alone].append(meter.now() - start)
    return max(
        1.0, statistics.median(times[False]) / statistics.median(times[True] or times[False])
    )

"""The order in which each rank of a pipeline works. Stage i runs on rank i mod ranks.

Every schedule merges the same two sequences, a rank's forwards and its backwards. Schedules differ
in how far the forwards run ahead, and in whether weight gradients are deferred.

The Trainer runs these orders on the runtime of `torch.distributed.pipelining`. They are not taken
from its schedule classes, because the planner needs them without torch, and searches over
`loop_batch` and `prefetch`, which those classes do not take.
"""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from steplab.core.schedules import SCHEDULES, Schedule


class ScheduleOrder(msgspec.Struct, frozen=True):
    schedule: str
    loops: int
    """Stages on each rank."""
    loop_batch: int
    """Micro-batches that a stage runs before its rank turns to its next stage."""
    prefetch: int
    """Extra warm-up forwards, at most as many as there are ranks after this one."""

    @property
    def traits(self) -> Schedule:
        return SCHEDULES[self.schedule]


class Action(NamedTuple):
    kind: str
    """`F` forward, `B` backward, or its halves: `I` input gradients and `W` weight gradients."""
    stage: int
    micro_batch: int


def actions(
    order: ScheduleOrder,
    ranks: int,
    micro_batches: int,
    split: Sequence[bool] = (),
    *,
    trains: bool = True,
) -> list[list[Action]]:
    """Each rank's actions. Under zero-bubble the stages marked in `split` use I and W for B."""
    rows: list[list[Action]] = [[] for _ in range(ranks)]
    for action in sequence(order, ranks, micro_batches, split, trains=trains):
        rows[action.stage % ranks].append(action)
    return rows


def sequence(
    order: ScheduleOrder,
    ranks: int,
    micro_batches: int,
    split: Sequence[bool] = (),
    *,
    trains: bool = True,
) -> list[Action]:
    """All ranks' actions in one order in which each comes after those that it needs."""
    merged = _Merge(order, ranks, micro_batches, trains).run()
    splitting = {stage for stage, splits in enumerate(split) if splits}
    if not order.traits.splits_backward or not splitting:
        return merged
    return _defer_weight_gradients(merged, ranks, splitting)


class _Merge:
    """Builds the order by stepping through all ranks, so that the result cannot deadlock."""

    def __init__(self, order: ScheduleOrder, ranks: int, micro_batches: int, trains: bool) -> None:
        self.ranks, self.stages = ranks, ranks * order.loops
        self.passes = [
            (loop * ranks, micro_batch)
            for first in range(0, micro_batches, order.loop_batch)
            for loop in range(order.loops)
            for micro_batch in range(first, min(first + order.loop_batch, micro_batches))
        ]
        self.warmup = [_warmup(order, ranks - 1 - rank, micro_batches) for rank in range(ranks)]
        self.forwards = [0] * ranks
        self.backwards = [0 if trains else len(self.passes)] * ranks
        self.total = len(self.passes) * ranks * (2 if trains else 1)
        # Counts are enough to say what is done, as a stage takes its micro-batches in order.
        self.forwarded = [0] * self.stages
        self.returned = [0] * self.stages
        self.done: list[Action] = []

    def run(self) -> list[Action]:
        while len(self.done) < self.total:
            before = len(self.done)
            for rank in range(self.ranks):
                while self._forward(rank) if self._wants_forward(rank) else self._backward(rank):
                    pass
            # A round with fewer micro-batches than ranks can leave all waiting for each other.
            # An early backward frees memory, so that is tried first. One of the two can always
            # go on, as the forwards alone never wait in a circle, and nor do the backwards.
            if len(self.done) == before and not any(map(self._backward, range(self.ranks))):
                next(filter(self._forward, range(self.ranks)))
        return self.done

    def _wants_forward(self, rank: int) -> bool:
        forwards = self.forwards[rank]
        return forwards < len(self.passes) and forwards - self.backwards[rank] <= self.warmup[rank]

    def _forward(self, rank: int) -> bool:
        if self.forwards[rank] == len(self.passes):
            return False
        offset, micro_batch = self.passes[self.forwards[rank]]
        stage = offset + rank
        if stage and self.forwarded[stage - 1] <= micro_batch:
            return False
        self.forwards[rank] += 1
        self.forwarded[stage] += 1
        self.done.append(Action("F", stage, micro_batch))
        return True

    def _backward(self, rank: int) -> bool:
        if self.backwards[rank] == len(self.passes):
            return False
        offset, micro_batch = self.passes[self.backwards[rank]]
        stage = self.stages - self.ranks - offset + rank
        ready = self.forwarded[stage] if stage == self.stages - 1 else self.returned[stage + 1]
        if ready <= micro_batch:
            return False
        self.backwards[rank] += 1
        self.returned[stage] += 1
        self.done.append(Action("B", stage, micro_batch))
        return True


def _warmup(order: ScheduleOrder, ranks_after: int, micro_batches: int) -> int:
    """The warm-up: how many forwards a rank runs before it alternates with backwards."""
    if order.traits.forwards_first:
        return order.loops * micro_batches
    earlier_loops = (order.loops - 1) * min(order.loop_batch, micro_batches)
    return earlier_loops + ranks_after + min(order.prefetch, ranks_after)


def _defer_weight_gradients(merged: list[Action], ranks: int, splitting: set[int]) -> list[Action]:
    """Rank r runs each W after r further backwards, so no rank holds more activations
    than rank 0."""
    result = []
    backwards: list[list[Action]] = [[] for _ in range(ranks)]
    for action in merged:
        if action.kind == "F":
            result.append(action)
            continue
        _, stage, micro_batch = action
        result.append(Action("I", stage, micro_batch) if stage in splitting else action)
        rank = stage % ranks
        backwards[rank].append(action)
        if len(backwards[rank]) > rank and (due := backwards[rank].pop(0)).stage in splitting:
            result.append(Action("W", due.stage, due.micro_batch))
    left = (due for waiting in backwards for due in waiting if due.stage in splitting)
    return result + [Action("W", due.stage, due.micro_batch) for due in left]

"""Lists the schedules, with their loops and prefetch, that the planner tries for a request."""

from collections.abc import Iterator, Sequence
from itertools import pairwise

from steplab.core.errors import Unsupported
from steplab.core.schedules import SCHEDULES, Schedule, plain_schedule
from steplab.sim.schedules import ScheduleOrder
from steplab.sim.stages import GroupSums

_MOST_LOOPS = 3


def candidates(
    model: GroupSums,
    schedule: str | None,
    loops: int | None,
    loop_batch: int | None,
    prefetch: int | None,
    cuts: Sequence[int] | None,
) -> list[ScheduleOrder]:
    """The simplest first. Raises Unsupported when the options contradict each other."""
    if schedule is not None and schedule not in SCHEDULES:
        raise Unsupported(f"there is no schedule {schedule!r}; try {', '.join(SCHEDULES)}")
    if cuts is not None:
        loops = _loops_of(cuts, loops, model)
    orders = []
    for count in _loop_counts(model, schedule, loops):
        for name in [schedule] if schedule else _schedules(count, prefetch, model.trains):
            sizes = [loop_batch] if loop_batch else _loop_batches(model, count)
            leads = [prefetch] if prefetch is not None else _prefetches(model)
            if SCHEDULES[name].forwards_first:  # no forward pass is left to prefetch
                leads = [0]
            orders += [ScheduleOrder(name, count, size, lead) for lead in leads for size in sizes]
    return orders


def _loops_of(cuts: Sequence[int], loops: int | None, model: GroupSums) -> int:
    ranks, stages = model.machine.ranks, len(cuts) + 1
    if any(a >= b for a, b in pairwise([0, *cuts, model.size])):
        raise Unsupported(
            "the cuts leave a stage empty; give each once, in the order in which the model runs, "
            "and none at its very start"
        )
    made = f"the cuts make {stages} stage{'s' * (stages > 1)}"
    if stages % ranks:
        raise Unsupported(
            f"{made}, which {ranks} ranks cannot share evenly; "
            f"give {ranks - 1}, {2 * ranks - 1} or {3 * ranks - 1} cuts"
        )
    if loops is not None and loops * ranks != stages:
        raise Unsupported(
            f"{made}, but pp={ranks} with loops={loops} needs {loops * ranks}; "
            "leave loops unset, or change the cuts"
        )
    return stages // ranks


def _loop_counts(model: GroupSums, schedule: str | None, loops: int | None) -> list[int]:
    ranks = model.machine.ranks
    traits = SCHEDULES[schedule] if schedule else Schedule()
    if not traits.may_loop and loops not in (None, 1):
        raise Unsupported(
            f"schedule {schedule} runs one stage on each rank, not {loops}; "
            f"try schedule {plain_schedule(looped=True)}"
        )
    fewest = loops or traits.fewest_loops
    if fewest * ranks > model.size:
        advice = "loops=1" if model.size >= ranks else "a smaller pp" if model.size > 1 else "pp=1"
        raise Unsupported(
            f"the model can be cut into at most {model.size} stage{'s' * (model.size != 1)}, and "
            f"pp={ranks} with loops={fewest} needs {fewest * ranks}; try {advice}"
        )
    most = loops or (min(_MOST_LOOPS, model.size // ranks) if traits.may_loop else 1)
    return list(range(fewest, most + 1))


def _schedules(loops: int, prefetch: int | None, trains: bool) -> Iterator[str]:
    yield plain_schedule(looped=loops > 1)
    for name, traits in SCHEDULES.items():
        suits = traits.may_loop or loops == 1
        if trains and suits and not traits.is_plain and not (prefetch and traits.forwards_first):
            yield name


def _loop_batches(model: GroupSums, loops: int) -> list[int]:
    """The values of `loop_batch` to try. At least as many as there are ranks keep them all busy,
    and more can hide slow links."""
    ranks, count = model.machine.ranks, model.micro_batches
    tight = model.machine.memory_limit is not None  # smaller rounds hold fewer activations
    if loops == 1:
        return [count]
    if count <= 8:
        return sorted(range(1, count + 1), key=lambda size: (size < ranks, abs(size - ranks)))
    # A short last round idles ranks, so rounds are made about equal.
    even = {-(-count // max(1, count // size)) for size in (ranks, ranks + ranks // 2, 2 * ranks)}
    sizes = sorted({min(ranks, count), *even, *([count] if count <= 4 * ranks else [])})
    return sizes + sorted({ranks // 2, 1} - {0, *sizes}, reverse=True) * tight


def _prefetches(model: GroupSums) -> list[int]:
    most = min(model.machine.ranks, model.micro_batches) - 1 if model.trains else 0
    return sorted({0, min(1, most), min(2, most), most})

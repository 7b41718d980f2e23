"""Whether one rank holds up the others, beyond what noise explains."""

from statistics import fmean, median, stdev

from steplab.trace.result import RankAnalysis, Straggler

Caused = dict[int, dict[int, float]]
"""By rank and then by stretch: how long the others waited for it. See `stretches`."""

_LEAST_COST = 0.03
"""The share of a step below which a late rank is not worth naming."""
_BEYOND_NOISE = 0.2
"""The share of a single step that is taken for more than noise."""
_STUDENT = {2: 31.8, 3: 7.0, 4: 4.5, 5: 3.7, 6: 3.4, 7: 3.1, 8: 3.0, 9: 2.9, 10: 2.8}
"""By the number of samples, the standard errors that noise exceeds in 2% of cases."""
_STUDENT_FOR_MANY = 2.6
UNMARKED_STRETCHES = 5


def stretches(rank: RankAnalysis) -> list[int]:
    """What counts as a sample: each step or, without steps, each equal part of the file."""
    return rank.selected_steps or list(range(UNMARKED_STRETCHES))


def find_straggler(
    ranks: dict[int, RankAnalysis], caused: Caused, began: dict[int, float]
) -> Straggler | None:
    """A rank that the others wait for far more than for any other, step after step."""
    if len(ranks) < 2:
        return None
    total = {rank: sum(by_stretch.values()) for rank, by_stretch in caused.items()}
    worst, second = sorted(total, key=lambda rank: -total[rank])[:2]
    rank = ranks[worst]
    if total[worst] < max(2 * total[second], _LEAST_COST * rank.selected.wall_us):
        return None
    leads = [caused[worst].get(n, 0) - caused[second].get(n, 0) for n in stretches(rank)]
    by_step = leads if rank.selected_steps else [sum(leads)]
    if not (_significant(leads) or _always_large(by_step, rank)):
        return None
    mine, others = _own_time(rank), [_own_time(r) for r in ranks.values() if r is not rank]
    excess = {cause: mine[cause] - median(other[cause] for other in others) for cause in mine}
    cost = total[worst] / rank.step_count
    if len(rank.selected_steps) == 1:
        excess["start"] = began[worst] - median(began[r] for r in ranks if r != worst)
    # A rank that only passes on another's delay has no more to do than the rest.
    if max(sum(excess.values()), excess.get("start", 0)) < cost / 4:
        return None
    cause = max(excess, key=lambda cause: excess[cause])
    return Straggler(rank=worst, cost_us=cost, cause=cause, excess_us=excess[cause])


def _significant(leads: list[float]) -> bool:
    errors = _STUDENT.get(len(leads), _STUDENT_FOR_MANY)
    return len(leads) > 1 and fmean(leads) > errors * stdev(leads) / len(leads) ** 0.5


def _always_large(leads: list[float], rank: RankAnalysis) -> bool:
    """For steps too few for a test, or of which one very long lead swells the variance."""
    chosen = set(rank.selected_steps)
    steps = [step.time.wall_us for step in rank.steps if step.number in chosen]
    share = _BEYOND_NOISE / len(leads) ** 0.5
    return bool(min(leads) >= share * median(steps or [rank.selected.wall_us]))


def _own_time(rank: RankAnalysis) -> dict[str, float]:
    time = rank.selected
    parts = {"compute": time.compute_us, "memory": time.exposed_memory_us, **time.idle_causes_us}
    return {cause: us / rank.step_count for cause, us in parts.items() if cause != "rank"}

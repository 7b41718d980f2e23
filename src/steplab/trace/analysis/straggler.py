"""Finds the straggler: a rank that delays the others by more than noise can explain."""

from statistics import fmean, median, stdev

from steplab.trace.result import RankAnalysis, Straggler

WaitsCaused = dict[int, dict[int, float]]
"""By rank and then by sample: how long the others waited for it. See `sample_numbers`."""

_MIN_COST = 0.03
"""The share of a step below which a late rank is not worth naming."""
_BEYOND_NOISE = 0.2
"""A delay of this share of a step is significant even if there is only one step."""
_T_CRITICAL = {2: 31.8, 3: 7.0, 4: 4.5, 5: 3.7, 6: 3.4, 7: 3.1, 8: 3.0, 9: 2.9, 10: 2.8}
"""Student's t at 2%, two-sided, by the number of samples. Importing scipy would be slower than
analysing most traces."""
_T_CRITICAL_FOR_MANY = 2.6
SAMPLES_WITHOUT_STEPS = 5


def sample_numbers(rank: RankAnalysis) -> list[int]:
    """What counts as a sample: each step or, without steps, each equal part of the file."""
    return rank.selected_steps or list(range(SAMPLES_WITHOUT_STEPS))


def find_straggler(
    ranks: dict[int, RankAnalysis], caused: WaitsCaused, began: dict[int, float]
) -> Straggler | None:
    """A rank that the others wait for far more than for any other, step after step."""
    if len(ranks) < 2:
        return None
    total = {rank: sum(by_sample.values()) for rank, by_sample in caused.items()}
    worst, second = sorted(total, key=lambda rank: -total[rank])[:2]
    rank = ranks[worst]
    if total[worst] < max(2 * total[second], _MIN_COST * rank.selected.wall_us):
        return None
    leads = [caused[worst].get(n, 0) - caused[second].get(n, 0) for n in sample_numbers(rank)]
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
    errors = _T_CRITICAL.get(len(leads), _T_CRITICAL_FOR_MANY)
    return len(leads) > 1 and fmean(leads) > errors * stdev(leads) / len(leads) ** 0.5


def _always_large(leads: list[float], rank: RankAnalysis) -> bool:
    """Whether the delay is large in every step.

    The t-test misses that when there are few steps, or when one long delay inflates the variance.
    """
    chosen = set(rank.selected_steps)
    steps = [step.time.wall_us for step in rank.steps if step.number in chosen]
    share = _BEYOND_NOISE / len(leads) ** 0.5
    return bool(min(leads) >= share * median(steps or [rank.selected.wall_us]))


def _own_time(rank: RankAnalysis) -> dict[str, float]:
    time = rank.selected
    parts = {"compute": time.compute_us, "memory": time.exposed_memory_us, **time.idle_causes_us}
    return {cause: us / rank.step_count for cause, us in parts.items() if cause != "rank"}

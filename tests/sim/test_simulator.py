"""Simulated times and memory, against closed forms and a plain replay."""

from collections import defaultdict
from random import Random

import numpy as np
import pytest
from msgspec.structs import asdict, replace
from planning_cases import every_order, random_groups, random_machine

from steplab.sim.costs import LinkCost, MachineCosts, OperatorGroup, fit_link
from steplab.sim.events import Contention, TaskGraph
from steplab.sim.pipeline import PipelineEstimate
from steplab.sim.planner import plan
from steplab.sim.schedules import ScheduleOrder, actions
from steplab.sim.stages import GroupSums

LAYER = OperatorGroup(1, 2, 1, 0, 0, 0, 0, 0, 0)
IDEAL = MachineCosts(4, LinkCost(0, 0), 0, 1, 0)


def test_tasks_wait_for_their_resource_and_their_dependencies():
    graph = TaskGraph()
    first, second = graph.add("a"), graph.add("b")
    graph.add("a")
    graph.add("c", [first, second])
    assert graph.ends([1, 5, 2, 1]) == [1, 5, 3, 6]
    both = graph.ends_of_many(np.array([[1, 5, 2, 1], [7, 5, 2, 1]]).T)
    assert both.T.tolist() == [[1, 5, 3, 6], [7, 5, 9, 8]]


def test_a_worker_is_faster_while_it_is_alone():
    contention, starts, ends = Contention(2, 2.0), np.array([0.0, 2, 7]), np.array([4.0, 6, 9])
    assert [each.tolist() for each in contention.real_times(starts, ends)] == [[0, 1, 5], [3, 4, 6]]
    assert contention.span(starts[:, None], ends[:, None]) == [6]


@pytest.mark.parametrize(
    ("schedule", "loops", "waiting"),
    [("gpipe", 1, 18), ("1f1b", 1, 18), ("interleaved", 2, 9), ("zero-bubble", 1, 6)],
)
def test_the_textbook_bubbles(schedule, loops, waiting):
    cuts = range(2 // loops, 8, 2 // loops)
    choice = plan([LAYER] * 8, IDEAL, 8, schedule=schedule, cuts=cuts, loop_batch=4, prefetch=0)
    assert choice.step == 48 + waiting
    assert choice.bubble == pytest.approx(waiting / choice.step)


def test_ranks_on_one_core_gain_nothing():
    assert plan([LAYER] * 8, replace(IDEAL, alone_speed=4), 5).step == pytest.approx(5 * 24 / 4)


def test_a_shared_parameter_is_held_once_a_rank_and_summed_between_ranks():
    tied = replace(LAYER, shared={"embedding": 1000})
    machine = MachineCosts(2, LinkCost(0, 0.01), 0, 4, 0.001)
    apart = plan([tied, LAYER, LAYER, tied], machine, 1, schedule="gpipe", cuts=[1, 2, 3])
    together = plan([tied, LAYER, tied, LAYER], machine, 1, schedule="gpipe", cuts=[1, 2, 3])
    assert (apart.rank_memory, apart.step) == ([4000, 4000], 12 + 10 + 1)
    assert (together.rank_memory, together.step) == ([4000, 0], 12 + 1)


def replay(groups, machine, micro_batches, choice):
    """The step and each rank's memory, one action at a time."""
    ranks, parts = machine.ranks, [groups[stage.start : stage.end] for stage in choice.stages]
    rows = actions(choice.order, ranks, micro_batches, choice.split)
    clock, arrived, held, peak = defaultdict(float), {}, [0] * ranks, [0] * ranks

    def total(stage, field):
        return sum(getattr(group, field) for group in parts[stage])

    while any(rows):
        for rank, row in enumerate(rows):
            if not row:
                continue
            kind, stage, micro_batch = row[0]
            way = 1 if kind == "F" else -1
            waits = kind != "W" and 0 <= stage - way < len(parts)
            if waits and (way, stage, micro_batch) not in arrived:
                continue
            row.pop(0)
            whole, late = total(stage, "backward"), total(stage, "backward_weights")
            cost = {"F": total(stage, "forward"), "B": whole, "I": whole - late, "W": late}[kind]
            start = max(clock[rank], arrived[way, stage, micro_batch] if waits else 0)
            clock[rank] = start + cost + machine.action_overhead
            held[rank] += way * total(stage, "activation_bytes") * (kind != "I")
            peak[rank] = max(peak[rank], held[rank])
            if kind != "W" and 0 <= stage + way < len(parts):
                edge, link = parts[min(stage, stage + way)][-1], (rank, (rank + way) % ranks)
                cost = edge.sent_tensors * machine.link.seconds(edge.sent_bytes / edge.sent_tensors)
                clock[link] = max(clock[link], clock[rank]) + cost
                arrived[way, stage + way, micro_batch] = clock[link]
    optimizer = [0] * ranks
    for stage, part in enumerate(parts):
        optimizer[stage % ranks] += total(stage, "optimizer")
        peak[stage % ranks] += total(stage, "resident_bytes")
        for side in (stage, stage + 1) if stage < len(parts) - 1 else ():
            peak[side % ranks] += 2 * micro_batches * part[-1].sent_bytes
    for rank in range(ranks):
        peak[rank] += max(group.working_bytes for part in parts[rank::ranks] for group in part)
    return max(clock.values()) + max(optimizer), peak


def test_time_and_memory_match_a_plain_replay():
    random = Random(0)
    for _ in range(150):
        ranks, micro_batches = random.randint(2, 4), random.randint(1, 9)
        groups = [replace(group, shared={}) for group in random_groups(random, 20)]
        machine = replace(random_machine(random, ranks), alone_speed=1)
        order = random.choice(list(every_order(ranks, micro_batches, 3)))
        cuts = sorted(random.sample(range(1, 20), order.loops * ranks - 1))
        options = asdict(order) | {"cuts": cuts, "can_split": lambda start, end: start % 3 > 0}
        choice = plan(groups, machine, micro_batches, **options)
        step, memory = replay(groups, machine, micro_batches, choice)
        assert (choice.step, choice.rank_memory) == (pytest.approx(step), memory)


def test_two_short_schedules_extrapolate_to_a_long_one():
    random = Random(0)
    for _ in range(40):
        ranks, micro_batches = random.randint(2, 4), random.randint(70, 120)
        groups, machine = random_groups(random, 20), random_machine(random, ranks)
        name = random.choice(["gpipe", "interleaved", "zero-bubble"])
        order = ScheduleOrder(
            name, random.randint(1, 3), random.randint(1, 6), random.randint(0, 2)
        )
        cuts = sorted(random.sample(range(1, 20), order.loops * ranks - 1))
        exact = plan(groups, machine, micro_batches, cuts=cuts, **asdict(order))
        estimate = PipelineEstimate(GroupSums(groups, machine, micro_batches), order)
        step, memory = estimate(np.array([[0, *cuts, 20]] * 2).T)
        assert step[0] == pytest.approx(exact.step, rel=0.02)
        assert memory[:, 0].tolist() == pytest.approx(exact.rank_memory)


@pytest.mark.parametrize(
    "link", [LinkCost(5e-5, 1e-9), LinkCost(2e-5, 1e-10, 65536), LinkCost(1e-4, 0)]
)
def test_a_link_is_recovered_from_noisy_timings(link):
    random, sizes = Random(0), [4**power for power in range(1, 13)]
    samples = [(size, link.seconds(size) * random.uniform(0.98, 1.02)) for size in sizes]
    samples[3] = (samples[3][0], samples[3][1] * 30)
    fitted = fit_link(samples)
    for size in sizes:
        assert fitted.seconds(size) == pytest.approx(link.seconds(size), rel=0.06)

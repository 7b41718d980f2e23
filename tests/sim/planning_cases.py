"""Random planning problems, and the best answer to each by trying everything."""

import itertools
import math

import msgspec
import numpy as np

from steplab.sim.costs import LinkCost, MachineCosts, OperatorGroup
from steplab.sim.pipeline import SimulatedSchedule
from steplab.sim.schedules import ScheduleOrder
from steplab.sim.stages import GroupSums, StageCosts


def random_groups(random, count):
    spread, groups = random.choice([0.2, 1, 1.5]), []
    tied = set(random.sample(range(count), min(count, random.choice([0, 2, 3]))))
    for index in range(count):
        forward = random.lognormvariate(-7, spread)
        backward = forward * random.uniform(1, 3)
        groups.append(
            OperatorGroup(
                forward=forward,
                backward=backward,
                backward_weights=backward * random.choice([0, 0.3, 0.6]),
                optimizer=forward * random.random(),
                resident_bytes=random.randrange(40_000_000),
                activation_bytes=random.randrange(20_000_000),
                working_bytes=random.randrange(4_000_000),
                sent_bytes=random.choice([10_000, 100_000, 2_000_000]),
                sent_tensors=random.randint(1, 3),
                shared={"tied": 3_000_000} if index in tied else {},
            )
        )
    return groups


def random_machine(random, ranks):
    link = LinkCost(random.choice([0, 5e-5, 3e-4]), random.choice([1e-10, 1e-9]), 4096)
    return MachineCosts(ranks, link, random.choice([0, 1e-4]), 4, 1e-10, random.choice([1, 1, 1.4]))


def every_order(ranks, micro_batches, most_loops):
    for loops in range(1, most_loops + 1):
        for size in range(1, micro_batches + 1) if loops > 1 else [micro_batches]:
            yield ScheduleOrder("gpipe", loops, size, 0)
            for prefetch in range(ranks):
                yield ScheduleOrder("interleaved" if loops > 1 else "1f1b", loops, size, prefetch)
                yield ScheduleOrder("zero-bubble", loops, size, prefetch)


def every_plan(groups, machine, micro_batches):
    """The step time and the largest rank's memory, for each order with each set of cuts."""
    model, ranks, count = GroupSums(groups, machine, micro_batches), machine.ranks, len(groups)
    steps, sizes = [], []
    orders = every_order(ranks, micro_batches, min(3, count // ranks))
    for loops, same in itertools.groupby(orders, lambda order: order.loops):
        ways = itertools.combinations(range(1, count), loops * ranks - 1)
        bounds = np.array([(0, *way, count) for way in ways]).T
        whole, halved = StageCosts(model, bounds, False), StageCosts(model, bounds, True)
        for order in same:
            run = SimulatedSchedule(model, order, micro_batches)
            stages = halved if order.schedule == "zero-bubble" else whole
            steps.append(run.span(stages) + run.after(stages))
            sizes.append(run.rank_bytes(stages).max(0))
    return np.concatenate(steps), np.concatenate(sizes)


def small_case(random, counts):
    """A problem and its best step time. In half of them the fastest plans do not fit."""
    ranks, micro_batches = random.choice([2, 2, 3, 4]), random.randint(1, 8)
    groups, machine = random_groups(random, random.choice(counts)), random_machine(random, ranks)
    steps, sizes = every_plan(groups, machine, micro_batches)
    if random.random() < 0.5:
        least, fastest = sizes.min(), sizes[steps.argmin()]
        limit = math.ceil(least + (fastest - least) * random.uniform(0.1, 0.9))
        machine, steps = msgspec.structs.replace(machine, memory_limit=limit), steps[sizes <= limit]
    return groups, machine, micro_batches, steps.min()

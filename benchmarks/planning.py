"""The pipeline planner: its plans against an exhaustive search, and its own CPU time."""

import statistics
import sys
import time
from random import Random

from common import HERE, show

from steplab.core.errors import Unsupported
from steplab.sim.costs import LinkCost, MachineCosts
from steplab.sim.planner import plan

sys.path.append(str(HERE.parent / "tests" / "simulate"))
from planning_cases import random_groups, small_case

CASES = int(sys.argv[1]) if len(sys.argv) > 1 else 150

for count, ranks, micro_batches, memory, limit in [
    (5000, 8, 32, None, 10),
    (5000, 8, 32, 50 * 10**9, 10),
    (5000, 8, 512, None, 10),
    (40, 2, 4, None, 0.2),
]:
    groups = random_groups(Random(0), count)
    machine = MachineCosts(ranks, LinkCost(5e-5, 1e-9), 1e-4, 4, 1e-10, 1.3, memory)
    start = time.process_time()
    plan(groups, machine, micro_batches)
    seconds = time.process_time() - start
    name = f"{count:,} groups, {ranks} ranks, {micro_batches} micro-batches"
    show(name + ", tight memory" * bool(memory), f"{seconds:.2f} s", seconds < limit)

ratios = []
for seed in range(CASES):
    groups, machine, micro_batches, best = small_case(Random(seed), range(6, 17))
    try:
        ratios.append(plan(groups, machine, micro_batches).step / best)
    except Unsupported:
        ratios.append(float("inf"))
figures = f"worst {max(ratios):.3f}, mean {statistics.mean(ratios):.3f}"
show(f"step over the best possible, {CASES} small cases", figures, max(ratios) <= 1.05)

"""What the planner chooses, what it refuses, and how a plan is shown."""

from random import Random

import msgspec
import pytest
from msgspec.structs import asdict, replace
from planning_cases import random_groups, random_machine, small_case

from steplab.bench.result import BenchResult
from steplab.cli import result_tables
from steplab.core.errors import Unsupported
from steplab.core.setup import Setup
from steplab.sim.costs import LinkCost, MachineCosts, OperatorGroup
from steplab.sim.planner import describe, plan
from steplab.sim.schedules import actions
from steplab.ui.pipeline import text

LAYER = OperatorGroup(0.01, 0.02, 0.01, 0, 10**6, 10**6, 0, 0, 0)
PAIR = MachineCosts(2, LinkCost(0, 0), 0, 1, 0)


def described(choice):
    modules = [[f"model.layers.{i}" for i in range(s.start, s.end)] for s in choice.stages]
    return describe(choice, [f"layers.{c}" for c in choice.cuts], modules, [12] * len(modules), [])


@pytest.mark.parametrize("seed", range(12))
def test_within_five_percent_of_an_exhaustive_search(seed):
    groups, machine, micro_batches, best = small_case(Random(seed), range(6, 16))
    choice = plan(groups, machine, micro_batches)
    assert best * 0.9999 <= choice.step <= best * 1.05
    assert max(choice.rank_memory) <= (machine.memory_limit or 1e18)


def test_a_choice_can_be_repeated_and_run():
    for random in map(Random, range(4)):
        groups, machine = random_groups(random, 40), random_machine(random, 2)
        choice = plan(groups, machine, 3)
        assert plan(groups, machine, 3, cuts=choice.cuts, **asdict(choice.order)) == choice
        rows = [[a for a, _, _ in choice.timeline if a.stage % 2 == rank] for rank in range(2)]
        assert rows == actions(choice.order, 2, 3, choice.split)


def test_a_heavy_head_gets_a_rank_to_itself():
    head = replace(LAYER, forward=10, backward=20)
    assert plan([LAYER] * 1000 + [head], PAIR, 8, schedule="1f1b").cuts == [1000]


def test_a_wide_cut_is_avoided():
    wide, narrow = (replace(LAYER, sent_bytes=size, sent_tensors=1) for size in (10**9, 10))
    groups = [wide] * 430 + [narrow] + [wide] * 569
    assert plan(groups, replace(PAIR, link=LinkCost(0, 1e-7)), 4, loops=1).cuts == [431]


def test_the_simpler_schedule_wins_unless_another_is_clearly_faster():
    assert plan([LAYER] * 12, PAIR, 2).order.schedule != "1f1b"
    order = plan([LAYER] * 12, PAIR, 300).order
    assert (order.schedule, order.loops, order.prefetch) == ("1f1b", 1, 0)


def test_equal_times_give_even_memory():
    free = OperatorGroup(0, 0, 0, 0, 10**9, 0, 0, 0, 0)
    assert plan([LAYER, *[free] * 10, LAYER], PAIR, 4, schedule="1f1b").cuts == [6]


def test_only_zero_bubble_asks_what_can_split():
    plan([LAYER] * 6, PAIR, 4, schedule="interleaved", can_split=lambda *_: pytest.fail("asked"))
    choice = plan([LAYER] * 6, PAIR, 4, schedule="zero-bubble", can_split=lambda *_: False)
    assert not any(choice.split)
    assert "zero-bubble runs as" in described(choice).notes[0]


def test_forward_only():
    choice = plan([replace(LAYER, optimizer=1)] * 4, PAIR, 3, loops=1, trains=False)
    assert (choice.step, choice.rank_memory) == (pytest.approx(0.08), [2 * 10**6] * 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schedule": "1f1b", "loops": 2}, "try schedule interleaved"),
        ({"schedule": "1f1b", "cuts": [1, 2, 3]}, "try schedule interleaved"),
        ({"cuts": [1, 2]}, "3 stages, which 2 ranks cannot share"),
        ({"cuts": [2], "loops": 2}, "loops=2 needs 4"),
        ({"cuts": [2, 2, 3]}, "stage empty"),
        ({"cuts": [5]}, "stage empty"),
        ({"loops": 3}, "at most 5 stages.*try loops=1"),
        ({}, "fits in 1 MB a rank: the nearest needs 6 MB on rank"),
    ],
)
def test_what_cannot_be_done_is_explained(options, message):
    with pytest.raises(Unsupported, match=message):
        plan([LAYER] * 5, replace(PAIR, memory_limit=10**6), 4, **options)


def test_the_picture_is_to_scale():
    shown = text(described(plan([LAYER] * 2, PAIR, 2, schedule="1f1b")), 34).splitlines()
    assert "rank 0 F0-F1-......B0====...B1====" in shown
    assert "rank 1 ...F0-B0====F1-B1====......" in shown
    assert shown[-1] == "this plan: --schedule 1f1b --prefetch 0 --cuts layers.1"


@pytest.mark.parametrize("width", [40, 80, 200])
@pytest.mark.parametrize("micro_batches", [1, 200])
def test_a_plan_fits_the_width_and_survives_the_store(width, micro_batches):
    options = {"schedule": "zero-bubble", "cuts": [1, 3, 30], "loop_batch": 2, "prefetch": 0}
    shown = described(plan([LAYER] * 40, PAIR, micro_batches, **options))
    *lines, flags = text(shown, width).splitlines()
    assert max(map(len, lines)) == width
    assert flags.endswith("--loops 2 --loop-batch 2 --cuts layers.1/layers.3/layers.30")
    assert (
        shown.truncated
        == (micro_batches == 200)
        == ("the first" in " ".join(" ".join(lines).split()))
    )
    assert "stage 3 on rank 1, from layers.30" in str(shown)
    stored = msgspec.json.encode(shown)
    assert len(stored) < 20_000
    assert msgspec.json.decode(stored, type=type(shown)) == shown


@pytest.mark.parametrize(("count", "pictures"), [(1, 1), (4, 4), (5, 0)])
def test_many_plans_become_two_columns(count, pictures):
    result = BenchResult(workload="net", setup=Setup(), status="planned")
    planned = replace(result, plan=described(plan([LAYER] * 2, PAIR, 2)))
    shown = "\n".join(line.plain for line in result_tables.lines([planned] * count + [result], 100))
    assert shown.count("this plan:") == pictures
    assert ("simulated  bubble" in shown) == (not pictures)

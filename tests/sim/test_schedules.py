"""Every schedule is complete, in order and free of deadlock."""

import itertools
from random import Random

import pytest

from steplab.core.schedules import SCHEDULES
from steplab.sim.schedules import ScheduleOrder, actions


def random_schedules(count):
    random = Random(0)
    for _ in range(count):
        ranks, micro_batches = random.randint(1, 6), random.randint(1, 13)
        name = random.choice(list(SCHEDULES))
        loops = 1 if name == "1f1b" else random.randint(1, 4)
        order = ScheduleOrder(name, loops, random.randint(1, 14), random.randint(0, 6))
        split = [random.random() < 0.7 for _ in range(ranks * loops)]
        yield order, ranks, micro_batches, split


def words(row):
    return " ".join(f"{stage}{kind}{micro_batch}" for kind, stage, micro_batch in row)


def needs(action, last):
    kind, stage, micro_batch = action
    if kind == "F":
        return [("F", stage - 1, micro_batch)] * (stage > 0)
    if kind == "W":
        return [("B", stage, micro_batch)]
    return [("F", stage, micro_batch)] + [("B", stage + 1, micro_batch)] * (stage < last)


def test_schedules_are_complete_and_never_deadlock():
    for order, ranks, micro_batches, split in random_schedules(500):
        rows = actions(order, ranks, micro_batches, split)
        for stage, splits in enumerate(split):
            own = [action for action in rows[stage % ranks] if action.stage == stage]
            kinds = "FIW" if splits and order.schedule == "zero-bubble" else "FB"
            assert len(own) == len(kinds) * micro_batches
            for kind in kinds:
                assert [a.micro_batch for a in own if a.kind == kind] == [*range(micro_batches)]
        done = set()
        while any(rows):
            ready = [row for row in rows if row and done >= {*needs(row[0], len(split) - 1)}]
            assert ready, (order, ranks, micro_batches)
            for kind, *rest in (row.pop(0) for row in ready):
                done.add((kind.replace("I", "B"), *rest))


def test_torch_accepts_them():
    from torch.distributed.pipelining import schedules

    for order, ranks, micro_batches, split in random_schedules(150):
        rows = {
            rank: [schedules._Action.from_str(word) for word in words(row).split()]
            for rank, row in enumerate(actions(order, ranks, micro_batches, split))
        }
        placed = schedules._validate_schedule(rows, ranks, len(split), micro_batches)
        assert placed == {stage: stage % ranks for stage in range(len(split))}
        count = sum(map(len, rows.values()))
        with_messages = schedules._add_send_recv(rows, placed.get, len(split))
        messages = 4 * (len(split) - 1) * micro_batches * (ranks > 1)
        assert sum(map(len, with_messages.values())) == count + messages


@pytest.mark.parametrize(
    ("order", "first", "last"),
    [
        (ScheduleOrder("gpipe", 1, 3, 0), "0F0 0F1 0F2 0B0 0B1 0B2", "1F0 1F1 1F2 1B0 1B1 1B2"),
        (ScheduleOrder("1f1b", 1, 3, 0), "0F0 0F1 0B0 0F2 0B1 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"),
        (ScheduleOrder("1f1b", 1, 3, 9), "0F0 0F1 0F2 0B0 0B1 0B2", "1F0 1B0 1F1 1B1 1F2 1B2"),
        (
            ScheduleOrder("zero-bubble", 1, 3, 0),
            "0F0 0F1 0B0 0F2 0B1 0B2",
            "1F0 1I0 1F1 1I1 1W0 1F2 1I2 1W1 1W2",
        ),
        (
            ScheduleOrder("interleaved", 2, 2, 0),
            "0F0 0F1 2F0 2F1 2B0 0F2 2B1 2F2 0B0 0B1 2B2 0B2",
            "1F0 1F1 3F0 3B0 3F1 3B1 1F2 1B0 3F2 1B1 3B2 1B2",
        ),
    ],
)
def test_known_orders(order, first, last):
    assert [words(row) for row in actions(order, 2, 3, [False, True])] == [first, last]


def test_forward_only():
    for loops, size in itertools.product([1, 3], [1, 2, 9]):
        rows = actions(ScheduleOrder("interleaved", loops, size, 0), 3, 5, trains=False)
        assert sorted(itertools.chain(*rows)) == [
            ("F", stage, micro_batch) for stage in range(3 * loops) for micro_batch in range(5)
        ]

"""Sharded DLRM against one process's plain training. It forks its ranks, which import nothing."""

import json
import os
import sys
import traceback
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed as dist
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from steplab import Trainer
from steplab.core.sharders import SHARDERS
from steplab.train.model import build_model
from steplab.zoo.load import load

RANK, RANKS, SHARE = 0, 3, 4


def tiny(name="DLRM_open_source", **arg):
    return load(name, arg, "tiny")


def batches(workload):
    torch.manual_seed(7)
    return [workload.batch(SHARE * RANKS) for _ in range(3)]


def own(batch):
    return tuple(tensor[RANK * SHARE : (RANK + 1) * SHARE] for tensor in batch)


def from_first(value):
    values = [value]
    dist.broadcast_object_list(values)
    return values[0]


def by_hand(workload, data, clip_norm, optimizer):
    model = build_model(workload, 0)
    start = {name: value.clone() for name, value in model.state_dict().items()}
    adam = optimizer and torch.optim.Adam(model.parameters(), lr=1e-4)
    stepper = adam or workload.optimizer(model.parameters())
    for batch in data:
        stepper.zero_grad()
        workload.loss(model, batch).backward()
        for parameter in model.parameters():
            parameter.grad = parameter.grad.to_dense()
        if clip_norm:
            assert torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm) > clip_norm
        stepper.step()
    return start, model.state_dict()


def agrees(workload, accum=2, tolerance=1e-3, **keys):
    """Compares how far each tensor has moved, which is far less than its size."""
    data = batches(workload)
    start, wanted = by_hand(workload, data, keys.get("clip_norm"), keys.get("optimizer"))
    trainer = Trainer(workload, dp=RANKS, batch=SHARE // accum, accum=accum, **keys)
    for batch in data:
        trainer.step(own(batch))
    found = from_first(trainer.state_dict())
    assert found.keys() == wanted.keys()
    for name, value in wanted.items():
        error = (found[name] - value).norm() / (value - start[name]).norm()
        assert error < tolerance, (name, error)
    return trainer


def every_sharder():
    layouts = set()
    for sharder in SHARDERS:
        for batched in (False, True):
            trainer = agrees(tiny(batched=batched), sharder=sharder)
            held = [None] * RANKS
            dist.all_gather_object(held, tuple(trainer.model.tables))
            assert sorted(name for names in held for name in names) == list("01234")
            assert all(p.grad.is_sparse for p in trainer.model.tables.parameters())
            layouts.add(tuple(held))
    assert len(layouts) == len(SHARDERS)


def rank_without_tables():
    for batched in (False, True):
        # Seed 0 gives no table to rank 2 of 3.
        workload = tiny("DLRM_DDP", batched=batched)
        for keys in ({"clip_norm": 0.01}, {"allreduce": "single"}, {"optimizer": "adam"}):
            trainer = agrees(workload, sharder="random", tolerance=1e-2, **keys)
        assert RANK < 2 or len(trainer.model.tables) == 0


def mixed_precision():
    for batched in (False, True):
        workload = tiny("DLRM_DDP", batched=batched)
        for precision in ("amp-bf16", "amp-fp16", "bf16", "fp16"):
            keys = {"precision": precision, "sharder": "random", "batch": 2, "accum": 2}
            trainer, exact = Trainer(workload, dp=RANKS, **keys), build_model(workload, 0)
            batch = batches(workload)[0]
            trainer.step(own(batch))
            workload.loss(exact, batch).backward()
            for name, grad in trainer.named_gradients():
                true = exact.get_parameter(name).grad.to_dense()
                assert (grad.to_dense() - true).norm() < 0.3 * true.norm(), (precision, name)


def resumes_under_another_sharder():
    data = batches(tiny())
    keys = {"dp": RANKS, "batch": SHARE, "optimizer": "adam"}
    first = Trainer(tiny(), sharder="contiguous", **keys)
    second = Trainer(tiny(batched=True), sharder="greedy-bytes", seed=1, **keys)
    first.step(own(data[0]))
    second.step(own(data[1]))
    second.load_checkpoint(from_first(first.checkpoint()))
    for trainer in (first, second):
        trainer.step(own(data[2]))
    assert_close(from_first(second.state_dict()), from_first(first.state_dict()))


class Allocations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not result.is_meta:
            self.shapes.add(tuple(result.shape))
        return result


def allocates_its_own_tables_only():
    with Allocations() as seen:
        trainer = Trainer(tiny(), dp=RANKS)
    tables = [(rows, 16) for rows in (300, 5, 40, 150, 12)]
    assert seen.shapes & set(tables) == set(tables[RANK::RANKS])
    assert trainer.parameter_count == sum(p.numel() for p in tiny().model().parameters())
    assert trainer.setup.sharder == "round-robin"


SCENARIOS = [
    every_sharder,
    rank_without_tables,
    mixed_precision,
    resumes_under_another_sharder,
    allocates_its_own_tables_only,
]


def run(rank, folder):
    global RANK
    RANK = rank
    os.environ.update(
        RANK=str(rank), WORLD_SIZE=str(RANKS), STEPLAB_RENDEZVOUS=f"file://{folder}/rendezvous"
    )
    torch.set_num_threads(1)
    outcomes = {}
    for scenario in SCENARIOS:
        try:
            outcomes[scenario.__name__] = scenario()
        except Exception:
            outcomes[scenario.__name__] = traceback.format_exc()
            raise  # The other ranks would wait for this one.
        finally:
            Path(folder, str(RANK)).write_text(json.dumps(outcomes))


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, (sys.argv[1],), RANKS, start_method="fork")

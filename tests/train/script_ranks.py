"""Under torchrun: trains each case as a pipeline and in a plain loop, and writes the gaps."""

import json
import sys
from pathlib import Path

import torch
from script_cases import CASES, Net, ragged_batches, weighted

import steplab


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.01, weight_decay=0.1)


def in_a_loop(model, loss, before_step, steps):
    optimizer = sgd(model.parameters())
    for step, batches in enumerate(steps):
        before_step(step)
        optimizer.zero_grad()
        results = [loss(model, batch) for batch in batches]
        pairs = [each if isinstance(each, tuple) else (each, 1) for each in results]
        (sum(total for total, _ in pairs) / sum(count for _, count in pairs)).backward()
        optimizer.step()
    return model.state_dict()


def in_a_pipeline(model, loss, before_step, steps):
    before_step(0)
    workload = steplab.Workload(lambda: model, lambda _: steps[0][0], loss, sgd)
    trainer = steplab.Trainer(workload, pp=2, accum=2, threads=1)
    for step, batches in enumerate(steps):
        before_step(step)
        trainer.step(micro_batches=batches)
    return trainer.state_dict()


def gap(expected, found):
    """An infinity in a mask equals itself, and NaN equals nothing."""
    return torch.where(expected == found, 0, (expected - found).abs().nan_to_num(1e9)).max()


def error_of(make, batches):
    states = []
    for train in (in_a_loop, in_a_pipeline):
        torch.manual_seed(0)
        states.append(train(*make(), [batches(count) for count in (2, 1, 3, 2)]))
    whole, split = states
    names = whole if torch.distributed.get_rank() == 0 else ()  # which alone gets every weight
    return max((float(gap(whole[name], split[name])) for name in names), default=None)


def rows(count):
    return [3 * torch.randn(5, 4) for _ in range(count)]


errors = {"ragged": error_of(lambda: (Net(), weighted, lambda _: None), ragged_batches)}
for name, (make, _) in CASES.items():
    errors[name] = error_of(make, rows)
if torch.distributed.get_rank() == 0:
    Path(sys.argv[1]).write_text(json.dumps(errors))

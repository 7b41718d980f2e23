"""Trains a workload in some setup on real ranks, and compares it with a plain loop."""

import torch
from rank_processes import on_ranks

import steplab

STEPS = 3
USUAL = {"device": "cpu", "batch": 2, "accum": 2, "clip_norm": 0.25}


def assert_equals_plain_loop(make_workload, tolerance=1e-3, **keys):
    """`make_workload` must be picklable. Returns rank 0's `trainer.report`."""
    keys = USUAL | keys
    ranks = steplab.Setup.read(keys).ranks
    return on_ranks(ranks, compare_with_plain_loop, make_workload, tolerance, keys)[0]


def compare_with_plain_loop(make_workload, tolerance, keys):
    workload = make_workload()
    trainer = steplab.Trainer(workload, **keys)
    setup, start = trainer.setup, trainer.state_dict()
    torch.manual_seed(1)
    data = [
        [[workload.batch(setup.batch) for _ in range(setup.accum)] for _ in range(setup.dp)]
        for _ in range(STEPS)
    ]
    losses = [trainer.step(micro_batches=step[trainer.replica]).item() for step in data]
    assert_replicas_agree(trainer)
    state = trainer.state_dict()
    if trainer.rank == 0:
        expected_losses, expected = plain_loop(workload, start, data, setup.clip_norm)
        torch.testing.assert_close(losses, expected_losses, rtol=tolerance / 10, atol=0)
        assert_same_changes(start, state, expected, tolerance)
    return trainer.report


def plain_loop(workload, start, data, clip_norm):
    torch.manual_seed(0)
    model = workload.model().train()
    model.load_state_dict(start)
    made = workload.optimizers(model) if workload.optimizers else None
    made = made or workload.optimizer(list(model.parameters()))
    optimizers, losses = made if isinstance(made, list | tuple) else [made], []
    for step in data:
        model.zero_grad()
        results = [workload.loss(model, batch) for replica in step for batch in replica]
        pairs = [result if isinstance(result, tuple) else (result, 1) for result in results]
        loss = sum(total for total, _ in pairs) / sum(count for _, count in pairs)
        loss.backward()
        if clip_norm:
            torch.nn.utils.clip_grad_norm_(model.parameters(), clip_norm)
        for optimizer in optimizers:
            optimizer.step()
        losses.append(loss.item())
    return losses, model.state_dict()


def assert_same_changes(start, state, expected, tolerance):
    """Each tensor's change is held against the size of that change, not of the tensor."""
    assert state.keys() == expected.keys()
    changes = {name: (expected[name].double() - start[name].double()).norm() for name in state}
    assert max(changes.values()) > 0
    for name, change in changes.items():
        error = (state[name].double() - expected[name].double()).norm()
        slack = 3e-7 * expected[name].double().norm() + 1e-3 * tolerance * max(changes.values())
        assert error <= tolerance * change + slack, f"{name} is {error / change:.1e} off"


def assert_replicas_agree(trainer):
    sums = {name: weight.double().sum().item() for name, weight in trainer.whole_parameters()}
    everyone = [sums]
    if torch.distributed.is_initialized():
        everyone *= torch.distributed.get_world_size()
        torch.distributed.all_gather_object(everyone, sums)
    for other in everyone:
        differing = [name for name in sums.keys() & other.keys() if sums[name] != other[name]]
        assert not differing, f"ranks differ in {differing}"

"""The ranks' FLOPs add up to those of the unsplit model."""

from functools import partial

import expert_models
import layout_models
import pytest
import torch
import torch.distributed as dist
from rank_processes import on_ranks

import steplab
from steplab.train import group
from steplab.train.flops import count_flops, tally_of
from steplab.train.flops.copies import UNDECIDED
from steplab.train.parallel.mesh import Mesh


def batches_of(workload, replicas):
    torch.manual_seed(1)
    return [workload.batch(2) for _ in range(replicas)]


def flops_of_rank(make_workloads, keys):
    """Each workload's count on this rank, and on rank 0 also that of a plain loop."""
    found = []
    for make_workload in make_workloads:
        workload = make_workload()
        trainer = steplab.Trainer(workload, device="cpu", batch=2, **keys)
        batches = batches_of(workload, trainer.setup.dp)
        step = partial(trainer.step, batches[trainer.replica])
        step()
        tally = tally_of(step, Mesh(trainer.setup).group("cp", "tp"))
        assert not list(tally.notes())
        found.append((tally.total, 0 if trainer.rank else plain_flops(workload, batches)))
    return found


def plain_flops(workload, batches):
    model = workload.model().train()
    return count_flops(lambda: [workload.loss(model, batch)[0].backward() for batch in batches])


def assert_same_flops(make_workloads, **keys):
    ranks = on_ranks(steplab.Setup.read(keys).ranks, flops_of_rank, make_workloads, keys)
    totals = torch.tensor(ranks).sum(0)
    assert totals[:, 0].tolist() == pytest.approx(totals[:, 1].tolist(), abs=len(ranks))


def test_under_ep_with_an_idle_rank():
    assert_same_flops([partial(expert_models.plain, reachable=2)], dp=2, ep=2)


@pytest.mark.slow
def test_under_ep_for_each_interface():
    kinds = ("mixtral", "llama4_text", "jetmoe")
    assert_same_flops([partial(expert_models.of_transformers, kind) for kind in kinds], dp=2, ep=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys",
    [
        {"tp": 2},
        {"cp": 2},
        {"dp": 2, "shard": "fsdp", "precision": "fp8"}
        | {"recompute": True, "recompute_policy": "selective"},
    ],
    ids=str,
)
def test_under_other_layouts(keys):
    models = ("llama", "plain", "mixtral")
    assert_same_flops([partial(layout_models.workload, model) for model in models], **keys)


def products_of_rank(scale):
    group.join("cpu")
    torch.manual_seed(0)
    x = torch.randn(8, 16, requires_grad=True)
    replicated, split = torch.randn(16, 16), scale * torch.randn(2, 16, 4)[dist.get_rank()]
    tally = tally_of(lambda: (x @ replicated @ split).sum().backward(), dist.group.WORLD)
    return tally.total, list(tally.notes())


@pytest.mark.parametrize(("scale", "notes"), [(1, []), (0, [UNDECIDED])])
def test_a_replicated_product_counts_once_and_a_split_one_on_each_rank(scale, notes):
    whole = 2 * 2 * 8 * 16 * (16 + 8)
    assert on_ranks(2, products_of_rank, scale) == [(whole / 2, notes)] * 2

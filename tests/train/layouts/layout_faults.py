"""Faults that other frameworks have had, planted in the process that loads the workload."""

import dataclasses

import layout_models
import torch

from steplab.train import pipeline_passes, rank_tensors, update
from steplab.train.parallel import data_parallel, mesh, shards, tensor
from steplab.train.parallel.sharding import base
from steplab.train.pipeline import stage
from steplab.train.tp import collectives


def cp_factor():
    """The gradients are summed over the context-parallel ranks, where they should be averaged."""
    finish = data_parallel.SingleAllReduce.finish

    def summed(self, totals):
        totals = finish(self, totals)
        for weight in self.objective.parameters():
            weight.grad *= self.size
        return totals

    data_parallel.SingleAllReduce.finish = summed


def ep_factor():
    base.ShardedReplicas._average_experts = lambda self: None


def norm_not_reduced():
    tensor.TensorParallel.finish_gradients = lambda self: None


def router_not_reduced():
    """The router is taken for one of the experts."""
    peers_of = mesh.Mesh.peers_of
    mesh.Mesh.peers_of = lambda self, weight: (
        self.expert_peers if weight.shape == (4, layout_models.WIDTH) else peers_of(self, weight)
    )


def partial_as_replicated():
    collectives.sum_gradient = lambda activation, ranks: activation


def replicas_counted_twice():
    rank_tensors.RankTensors.copies = lambda self, name, weight: 1


def norm_of_own_rank():
    """The norm misses other ranks' experts or stages."""
    norm = torch.nn.utils.get_total_norm
    update.WeightUpdate._norm = lambda self, grads: norm(list(grads.values()))


def rescaled_at_each_pass():
    backward = stage.NamedStageRunner.backward_one_chunk

    def rescaled(self, *args, **kwargs):
        backward(self, *args, **kwargs)
        for weight in self.submod.parameters() if self.is_first else ():
            weight.grad /= 2

    stage.NamedStageRunner.backward_one_chunk = rescaled


def tied_apart():
    pipeline_passes.PipelinePasses.finish = lambda self: None


def tied_doubled():
    finish = pipeline_passes.PipelinePasses.finish
    pipeline_passes.PipelinePasses.finish = lambda self: (finish(self), finish(self))


def fused_loaded_wrongly():
    """Whole weights are cut into shards without regard to their sections."""
    shard_like = shards.shard_like
    shards.shard_like = lambda values, weight: shard_like(values, weight.detach())


def fused_split_wrongly():
    """Each rank takes a contiguous part of a fused weight for its heads of q, k and v."""
    sharded = shards.sharded_parameter
    shards.sharded_parameter = lambda weight, mesh, dim, sections: sharded(weight, mesh, dim)


def workload(model, fault=None):
    if fault:
        globals()[fault]()
    if fault == "fused_loaded_wrongly":  # large enough to be filled in after it is sharded
        return dataclasses.replace(layout_models.workload(model, n_embd=64), defer_weights=True)
    return layout_models.workload(model)

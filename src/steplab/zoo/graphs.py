"""Graph networks from torch-geometric, trained to classify the nodes of random graphs.

A sample is a graph. All have the same size, so a batch holds them along dimension 0 and splits like
any other; the loss joins them into the one graph that torch-geometric expects.
"""

import warnings
from functools import partial

import torch
from torch import Tensor, nn

from steplab.core.errors import InputError
from steplab.core.workload import Workload
from steplab.zoo.arguments import Count
from steplab.zoo.losses import class_loss

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "`torch.jit.script` is deprecated")  # Not the user's to fix.
    from torch_geometric.nn import models


def basic_gnn(kind: str, width: int, *, layers: Count, nodes: Count, edges: Count) -> Workload:
    """The model class named `kind`, with `width` features, channels and classes."""
    if nodes < 2:
        raise InputError(f"nodes must be at least 2, not {nodes}")
    return Workload(
        model=partial(getattr(models, kind), width, width, num_layers=layers),
        batch=partial(_batch, width, nodes, edges),
        loss=_loss,
        default_batch=1,
    )


def _batch(width: int, nodes: int, edges: int, n: int) -> dict[str, Tensor]:
    sources = torch.randint(nodes, (n, edges))
    # No self-loops: GCN filters them out, so its shapes would change from batch to batch.
    targets = (sources + torch.randint(1, nodes, (n, edges))) % nodes
    return {
        "features": torch.randn(n, nodes, width),
        "edges": torch.stack([sources, targets], dim=1),
        "labels": torch.randint(width, (n, nodes)),
    }


def _loss(model: nn.Module, batch: dict[str, Tensor]) -> Tensor:
    features, edges = batch["features"], batch["edges"]
    n, nodes, _ = features.shape
    first_nodes = nodes * torch.arange(n, device=edges.device)
    joined = (edges + first_nodes[:, None, None]).transpose(0, 1).flatten(1)
    return class_loss(model(features.flatten(0, 1), joined), batch["labels"].flatten())

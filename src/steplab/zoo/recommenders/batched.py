"""Looks up many embedding tables in one call, as FBGEMM does, but with torch's own operators.

That avoids a dependency on FBGEMM, Meta's library of embedding kernels. The tables lie one after
another in one block of memory, and each parameter is a view of its rows. Parameter names, gradients
and checkpoints are therefore the same as without batching.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from steplab.core.sharders import EmbeddingTable


class _Columns(NamedTuple):
    """The layout of one sample's indices."""

    table: Tensor
    """For each column, the index of its table."""
    first_row: Tensor
    """For each column, where its table starts in the block."""
    starts: Tensor
    """For each table, its first column."""


class BatchedLookup:
    def __init__(self, tables: Sequence[EmbeddingTable]) -> None:
        self.lookups = [table.lookups for table in tables]
        self._first_rows = [0, *accumulate(table.rows for table in tables)]
        self._columns: dict[torch.device, _Columns] = {}

    def __call__(self, indices: Tensor, weights: Sequence[Tensor]) -> Tensor:
        """The sums of the rows, as samples × tables × width."""
        return _Lookup.apply(self, indices, *weights)

    def columns_on(self, device: torch.device) -> _Columns:
        if device not in self._columns:
            table = [index for index, count in enumerate(self.lookups) for _ in range(count)]
            first_row = [self._first_rows[index] for index in table]
            starts = [0, *accumulate(self.lookups[:-1])]
            self._columns[device] = _Columns(
                *(torch.tensor(values, device=device) for values in (table, first_row, starts))
            )
        return self._columns[device]

    def block(self, weights: Sequence[Tensor]) -> Tensor:
        """All tables as one tensor. `model.to()` separates them, so they are repacked if needed."""
        if not self._packed(weights):
            _pack(weights)
        width = weights[0].shape[1]
        return weights[0].detach().as_strided((self._first_rows[-1], width), (width, 1))

    def _packed(self, weights: Sequence[Tensor]) -> bool:
        storage, width = weights[0].untyped_storage(), weights[0].shape[1]
        return all(
            weight.untyped_storage() is storage and weight.storage_offset() == row * width
            for weight, row in zip(weights, self._first_rows, strict=False)
        )


@torch.no_grad()
def _pack(weights: Sequence[Tensor]) -> None:
    """Copies the tables into one block via the CPU, so that the device never holds them twice."""
    rows, width = [len(weight) for weight in weights], weights[0].shape[1]
    values = [weight.detach().cpu() for weight in weights]
    for weight in weights:
        weight.data = weight.new_empty(0)
    block = weights[0].new_empty(sum(rows), width)
    for weight, part in zip(weights, block.split_with_sizes(rows), strict=True):
        weight.data = part.copy_(values.pop(0))


class _Lookup(torch.autograd.Function):
    """Reads the block, and gives each table a sparse gradient of its own. All that touches the
    block happens in here, so that a pipeline sees one call that needs every table."""

    @staticmethod
    def forward(ctx: Any, layout: BatchedLookup, indices: Tensor, *weights: Tensor) -> Tensor:
        block, columns = layout.block(weights), layout.columns_on(indices.device)
        ctx.save_for_backward(indices, columns.table)
        ctx.lookups, ctx.shapes = layout.lookups, [weight.shape for weight in weights]
        samples = torch.arange(0, indices.numel(), indices.shape[1], device=indices.device)
        offsets = (samples[:, None] + columns.starts).flatten()
        sums = F.embedding_bag((indices + columns.first_row).flatten(), block, offsets, mode="sum")
        return sums.unflatten(0, (len(indices), len(weights)))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        indices, table = ctx.saved_tensors
        # Column by column, which makes each table's part contiguous.
        rows = indices.T.clone(memory_format=torch.contiguous_format).split_with_sizes(ctx.lookups)
        values = grad.transpose(0, 1).index_select(0, table).split_with_sizes(ctx.lookups)
        grads = [
            torch.sparse_coo_tensor(
                at.view(1, -1), part.flatten(0, 1), shape, check_invariants=False
            )
            for at, part, shape in zip(rows, values, ctx.shapes, strict=True)
        ]
        return None, None, *grads

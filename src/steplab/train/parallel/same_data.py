"""Makes sure that the ranks of one replica were given the same batch."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steplab.core.errors import InputError
from steplab.train import torch_private
from steplab.train.batches import tensors_in
from steplab.train.parallel.mesh import Mesh


class SameData:
    """Else one rank's inputs would meet another's labels. Only the first call checks."""

    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._due = mesh.replica_size > 1

    def require(self, micro_batches: Sequence[Any]) -> None:
        if not self._due:
            return
        mesh = self._mesh
        sums = mesh.exchange(list(map(checksum, tensors_in(micro_batches))))
        whole = "stages of one pipeline" if mesh.replica_size == mesh.pp else "parts of one replica"
        for rank, own in enumerate(sums):
            if own != sums[first := rank - rank % mesh.replica_size]:
                raise InputError(
                    f"ranks {first} and {rank} are {whole}, but got different batches; choose the "
                    "data by trainer.replica, not by the rank"
                )
        self._due = False


def checksum(tensor: Tensor) -> tuple[torch.Size, int]:
    values = torch_private.stored_values(tensor.detach()).cpu()
    packed = values.new_empty(values.shape).copy_(values).flatten()
    return tensor.shape, zlib.crc32(packed.view(torch.uint8).numpy().data)

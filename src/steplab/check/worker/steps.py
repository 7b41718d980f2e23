"""A step's micro-batches, the state that it starts from, and the tensors that it computes."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from steplab.train.model import seed_everything

NamedTensors = dict[str, Tensor]


@dataclass(frozen=True)
class SeededMicroBatch:
    data: Any
    key: tuple[int, ...]
    """The seed, so that the micro-batch gets the same random numbers on any rank and in any
    order."""

    def begin(self, retry: int) -> Any:
        """Seeds every generator, and returns a copy of the data, because a model may overwrite
        it."""
        seed_everything(int(np.random.SeedSequence([retry, *self.key]).generate_state(1)[0]))
        return copy.deepcopy(self.data)

    def redrawn(self) -> "SeededMicroBatch":
        """The same data with a different seed."""
        return SeededMicroBatch(self.data, (*self.key, 1))


StepData = Sequence[Sequence[SeededMicroBatch]]
"""One step's micro-batches, by replica."""


@dataclass
class StepStart:
    """The model's state before a step."""

    weights: NamedTensors
    buffers: NamedTensors


@dataclass
class StepOutcome:
    """What a step computed. A parameter without a gradient has no entry."""

    loss: Tensor
    gradients: NamedTensors
    buffers: NamedTensors
    outputs: NamedTensors = field(default_factory=dict)
    generator: bytes = b""
    rewritten: NamedTensors = field(default_factory=dict)
    """Weights that the forward pass itself changed, as an embedding's `max_norm` does."""

    def by_kind(self) -> dict[str, NamedTensors]:
        return {
            "loss": {"": self.loss},
            "output": self.outputs,
            "gradient": self.gradients,
            "buffer": self.buffers,
        }


def set_eval_mode(model: nn.Module) -> None:
    """Sets eval mode, but so that a backward pass can still run. cuDNN refuses one for a recurrent
    layer in eval mode, so such a layer stays in training mode with its dropout at 0."""
    for module in model.eval().modules():
        if isinstance(module, nn.RNNBase):
            module.training, module.dropout = True, 0.0


def generator_state(device: torch.device) -> bytes:
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    return b"".join(state.numpy().tobytes() for state in states)

"""Saves and restores all random generators at once: Python's, numpy's and torch's.

`torch.random.fork_rng` covers only torch's.
"""

import pickle
import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

RNG_STATE_BYTES = 16_384
_CPU = torch.device("cpu")


def get_rng_state(device: torch.device = _CPU) -> Tensor:
    """The state as a tensor of fixed size, so that ranks can send it to each other."""
    gpu = torch.cuda.get_rng_state(device).numpy() if device.type == "cuda" else None
    states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy(), gpu
    data = bytearray(pickle.dumps(states).ljust(RNG_STATE_BYTES, b"\0"))
    return torch.frombuffer(data, dtype=torch.uint8)


def set_rng_state(state: Tensor, device: torch.device = _CPU) -> None:
    """Restores a state from `get_rng_state`. It unpickles, so pass it nothing else."""
    python, numpy, cpu, gpu = pickle.loads(state.cpu().numpy().tobytes())
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(torch.from_numpy(cpu.copy()))
    if gpu is not None:
        torch.cuda.set_rng_state(torch.from_numpy(gpu.copy()), device)


@contextmanager
def rng_state_restored(device: torch.device = _CPU) -> Iterator[None]:
    """Restores all generators on exit."""
    before = get_rng_state(device)
    try:
        yield
    finally:
        set_rng_state(before, device)


@contextmanager
def forked_rng(device: torch.device, *salt: int) -> Iterator[None]:
    """Reseeds all generators from torch's current state and `salt`, and restores them on exit."""
    seed = zlib.crc32(torch.get_rng_state().numpy().tobytes() + repr(salt).encode())
    with rng_state_restored(device):
        random.seed(seed)
        np.random.seed(seed)
        # Not torch.manual_seed, which is slow: it formats a traceback for each unused device type.
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield

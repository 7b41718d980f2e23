"""The state of all random generators at once: Python's, numpy's and torch's."""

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
    """In a tensor of fixed size, so that it can travel between ranks."""
    gpu = torch.cuda.get_rng_state(device).numpy() if device.type == "cuda" else None
    states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy(), gpu
    data = bytearray(pickle.dumps(states).ljust(RNG_STATE_BYTES, b"\0"))
    return torch.frombuffer(data, dtype=torch.uint8)


def set_rng_state(state: Tensor, device: torch.device = _CPU) -> None:
    """Takes only what `get_rng_state` made."""
    python, numpy, cpu, gpu = pickle.loads(state.cpu().numpy().tobytes())
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(torch.from_numpy(cpu.copy()))
    if gpu is not None:
        torch.cuda.set_rng_state(torch.from_numpy(gpu.copy()), device)


@contextmanager
def rng_state_kept(device: torch.device = _CPU) -> Iterator[None]:
    """What is drawn inside leaves no trace outside."""
    before = get_rng_state(device)
    try:
        yield
    finally:
        set_rng_state(before, device)


@contextmanager
def side_stream(device: torch.device, *salt: int) -> Iterator[None]:
    """Draws inside come from a stream that depends on the salt and on torch's state outside, and
    leave no trace there."""
    seed = zlib.crc32(torch.get_rng_state().numpy().tobytes() + repr(salt).encode())
    with rng_state_kept(device):
        random.seed(seed)
        np.random.seed(seed)
        # torch.manual_seed would format a traceback for each kind of device that is not in use.
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield

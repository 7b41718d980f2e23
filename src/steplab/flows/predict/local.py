"""The profile of the machine that steplab runs on."""

import time
from collections.abc import Callable

import numpy as np
import psutil

from steplab.flows.sweep import Workers
from steplab.spec import machine
from steplab.spec.case import Case
from steplab.spec.datasheet import Datasheet
from steplab.spec.hardware import VERSION, Profile

_TORCH_BYTES = 300_000_000


def local_profile(case: Case, workers: Workers, notice: Callable[[str], None]) -> Profile:
    """For the case's device and threads, from a brief look at this machine's peak rates."""
    square, long = np.ones((768, 768), np.float32), np.ones(2**24, np.float32)
    sheet = Datasheet(
        memory_gib=psutil.virtual_memory().total / 2**30,
        memory_gbps=2 * long.nbytes / _best(lambda: np.multiply(long, 1, out=long)) / 1e9,
        fp32_tflops=2 * len(square) ** 3 / _best(lambda: square @ square) / 1e12,
        multiprocessors=machine.cores(),
    )
    return Profile(
        version=VERSION, name="this machine", device="cpu", datasheet=sheet, idle_bytes=_TORCH_BYTES
    )


def _best(work: Callable[[], object]) -> float:
    times = []
    for _ in range(5):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)

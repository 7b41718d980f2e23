"""Small workloads whose time, memory and arithmetic are known."""

import ctypes
import dataclasses
import fcntl
import itertools
import os
import signal
import subprocess
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import steplab


def linear(before=lambda: None, **fields):
    def loss(model, batch):
        before()
        return model(batch).square().mean()

    return steplab.Workload(lambda: nn.Linear(16, 8), lambda n: torch.randn(n, 16), loss, **fields)


def plain(label="", api_token=""):
    return linear(default_batch=3, tokens=lambda batch: 5 * len(batch))


def sleeper(ms=20, first_ms=0, only_rank=None):
    calls = itertools.count()

    def sleep():
        if only_rank in (None, int(os.environ["RANK"])):
            time.sleep((ms + (first_ms if next(calls) == 0 else 0)) / 1000)

    return linear(sleep)


def spike(mb=0):
    return linear(lambda: torch.ones(mb * 250_000))


def counted(label="", wait_for=None, ms=0):
    """Leaves a line for each forward pass, and can be held until a file appears."""

    def count():
        with Path("calls.txt").open("a") as calls:
            calls.write(f"{label} {os.getpid()}\n")
        while wait_for and not Path(wait_for).exists():
            time.sleep(0.02)
        time.sleep(ms / 1000)

    return linear(count)


def exclusive():
    """Like a GPU in exclusive mode, it serves one process at a time."""
    device = os.open("device", os.O_CREAT | os.O_RDWR)

    def claim():
        try:
            fcntl.flock(device, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError("CUDA-capable device(s) is/are busy or unavailable") from None

    return linear(claim)


class Slow(Dataset):
    def __init__(self, ms):
        self.ms = ms

    def __len__(self):
        return 203

    def __getitem__(self, index):
        time.sleep(self.ms / 1000)
        return torch.randn(16)


def loaded(ms=5, workers=0, form="function"):
    loaders = {
        "function": lambda n: DataLoader(Slow(ms), batch_size=n, num_workers=workers),
        "object": DataLoader(Slow(ms), batch_size=4),
        "list": [torch.randn(32, 16)] * 100,
    }
    return linear(loader=loaders[form])


def uneven():
    """One batch in four has 400 tokens a sample and the others 4. Each takes 10 µs."""
    batches = [torch.randn(8, 400 if i == 0 else 4, 16) for i in range(4)]

    def loss(model, batch):
        time.sleep(batch[..., 0].numel() * 1e-5)
        return model(batch).square().mean()

    return dataclasses.replace(
        linear(loader=batches, tokens=lambda b: b[..., 0].numel()), loss=loss
    )


def faulty(fault="none"):
    calls = itertools.count(1)

    def loss(model, batch):
        print("printed by the workload")
        value = model(batch).square().mean()
        return value * float("nan") if fault == "nan" and next(calls) == 3 else strike(fault, value)

    if fault == "factory":
        raise KeyError("no such layer")
    return steplab.Workload(lambda: nn.Linear(16, 8), lambda n: torch.randn(n, 16), loss)


def strike(fault, value):
    if fault == "segfault":
        ctypes.string_at(0)
    if fault == "exit":
        os._exit(0)
    if fault == "hang":
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        child = subprocess.Popen(["sleep", "600"], start_new_session=True)
        Path("pids.txt").write_text(f"{os.getpid()} {child.pid}")
        time.sleep(600)
    if fault == "hog":
        return [torch.ones(25_000_000) for _ in range(30)]
    if fault == "rank" and os.environ["RANK"] == "1":
        raise ValueError("only rank 1 is unhappy")
    if fault == "leak":
        raise RuntimeError(f"refused {os.environ['MY_TOKEN']} and {os.environ['OUTER_SECRET']}")
    return value


def slow_compiler(graph, inputs):
    time.sleep(0.5)
    return graph.forward


def amortised(ms=150, every=10, in_loss=False):
    """Its optimizer takes 2 ms. Every so many steps, or micro-batches, pay `ms` more."""
    calls = itertools.count(1)

    def pay(now):
        if now and next(calls) % every == 0:
            time.sleep(ms / 1000)

    class Amortised(torch.optim.SGD):
        def step(self):
            time.sleep(0.002)
            pay(not in_loss)
            super().step()

    def loss(model, batch):
        pay(in_loss)
        return model(batch).square().mean()

    return steplab.Workload(
        lambda: nn.Linear(8, 1), lambda n: torch.randn(n, 8), loss, lambda p: Amortised(p, lr=1e-3)
    )

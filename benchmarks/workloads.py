"""Workloads whose true time is known."""

import time

import torch

import steplab


def sleeper(ms: float = 250) -> steplab.Workload:
    def loss(model: torch.nn.Module, batch: torch.Tensor) -> torch.Tensor:
        time.sleep(ms / 1000)
        return model(batch).square().mean()

    return steplab.Workload(lambda: torch.nn.Linear(8, 8), lambda n: torch.randn(n, 8), loss)


def trivial() -> steplab.Workload:
    return sleeper(0)

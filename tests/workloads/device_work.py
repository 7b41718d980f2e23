"""Workloads that do a known thing on whichever device they are put."""

import dataclasses
import time

import torch
from torch import nn

import steplab


def spin(device, cycles):
    """On a GPU the call returns at once, so only a clock that waits for the device sees it."""
    if torch.device(device).type == "cuda":
        torch.cuda._sleep(cycles)
    else:
        time.sleep(cycles / 2e9)


def linear(before, gain=1.0):
    def loss(model, batch):
        before(batch.device)
        return model(batch).float().square().mean() * gain

    return steplab.Workload(
        lambda: nn.Linear(16, 8),
        lambda n: torch.randn(n, 16),
        loss,
        optimizer=lambda params: torch.optim.SGD(params, lr=0.1),
    )


def spinner(cycles=0):
    return linear(lambda device: spin(device, cycles))


def spike(mb=0):
    return linear(lambda device: torch.ones(mb * 250_000, device=device))


def scaled(gain=1.0):
    return linear(lambda device: None, gain)


def scheduled(gain=1.0):
    def halving(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    return dataclasses.replace(scaled(gain), lr_schedule=halving)

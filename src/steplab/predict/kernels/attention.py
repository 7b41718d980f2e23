"""The time of fused attention on a GPU.

No public timings exist to fit it to. The starting values give FlashAttention-2's known rates: about
200 TFLOP/s on an A100 and 340 on an H100.
"""

from typing import NamedTuple

import numpy as np

from steplab.predict.kernels.device import ModelledDevice, Number, slower_of
from steplab.predict.operators import Attention

START = {
    "latency_us": 6.0,
    "efficiency": 0.9,  # of the rate of large matrix products
    # For each kernel, the most FLOPs that a multiprocessor does in a cycle.
    "flash": 1750.0,
    "efficient": 1000.0,
    "cudnn": 4500.0,
    "cpu": 1000.0,
    "softmax": 20.0,  # the softmax costs as much as this many more elements in a head
    "prologue": 64.0,  # starting a block of queries costs as much as this many more keys
    "masked": 1.25,
    "dropout": 1.25,
    "backward": 1.15,  # the time of a backward FLOP, relative to a forward one
    "traffic": 1.3,
}
_BLOCK = 64


class AttentionScores(NamedTuple):
    blocks: Number
    """Blocks of queries, over all heads. Each runs on one multiprocessor."""
    keys: Number
    """The mean number of keys that a query attends to."""
    head_size: Number
    masked: Number
    dropout: Number
    backward: Number
    moved: Number


def seconds(device: ModelledDevice, units: str, kernel: str, sizes: AttentionScores) -> Number:
    c, workers = device.parts["attention"], device.sheet.multiprocessors
    products = device.sheet.flops(units) * device.parts[f"matmul_{units}"]["efficiency"]
    scores = np.maximum(sizes.blocks, workers) * _BLOCK * (sizes.keys + c["prologue"])
    flops = 4 * scores * (sizes.head_size + c["softmax"]) * (2.5 * c["backward"]) ** sizes.backward
    busy = flops * slower_of(1 / (products * c["efficiency"]), 1 / (c[kernel] * device.cycles), 8)
    busy = busy * c["masked"] ** sizes.masked * c["dropout"] ** sizes.dropout
    moving = device.stream(sizes.moved) * c["traffic"]
    return c["latency_us"] * 1e-6 * (1 + sizes.backward) + slower_of(busy, moving)


def describe(sizes: Attention, backward: bool, moved: int) -> AttentionScores:
    keys = float(-(-sizes.keys // _BLOCK) * _BLOCK)
    if sizes.causal:  # blocks above the diagonal are skipped
        keys = min(keys, max(keys - sizes.queries / 2, keys / 2) + _BLOCK / 2)
    blocks = sizes.batch * sizes.heads * -(-sizes.queries // _BLOCK)
    head_size = -(-sizes.head_size // 32) * 32
    return AttentionScores(blocks, keys, head_size, sizes.masked, sizes.dropout, backward, moved)

"""Reads the public timings of kernels and collectives in ../shared/data/gpu."""

import csv
import gzip
import random
import statistics
from collections import defaultdict
from functools import cache
from pathlib import Path
from typing import NamedTuple

from steplab.predict.kernels import convolution, matmul, memory
from steplab.predict.kernels.decompose import KernelModel, ModelledKernel
from steplab.predict.operators import Convolution
from steplab.sim.hardware.peaks import gpu_named

DATA = Path(__file__).resolve().parents[2] / "shared" / "data" / "gpu"
AICONFIGURATOR = {
    "a100-sxm-80": "a100_sxm",
    "h100-sxm": "h100_sxm",
    "h200": "h200_sxm",
    "b200": "b200_sxm",
    "l40s": "l40s",
}
_BINARY = ("add", "mul", "div", "pow")
_TRANSCENDENTAL = ("gelu", "tanh", "pow")


class Row(NamedTuple):
    kernel: ModelledKernel
    seconds: float
    operator: str
    """Rows of one operator share the host's time to launch it. Empty where that is left out."""


def read_csv(path: Path) -> list[dict[str, str]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return list(csv.DictReader(file))


@cache
def kernel_timings(sample: int = 400) -> dict[tuple[str, str], tuple[list[Row], list[Row]]]:
    """By GPU and part: rows to fit on, and as many others to score on, from each file."""
    found: dict[tuple[str, str], tuple[list[Row], list[Row]]] = defaultdict(lambda: ([], []))

    def add_sample(gpu: str, rows: list, read, most: int) -> None:
        rows = random.Random(0).sample(rows, min(len(rows), 2 * most))
        for number, row in enumerate(map(read, rows)):
            found[gpu, row.kernel.model.part][number % 2].append(row)

    for path in sorted((DATA / "neusight/kernels").rglob("*.csv.gz")):
        by_gpu = defaultdict(list)
        for row in read_csv(path):
            by_gpu[row["Device"]].append(row)
        for device, rows in by_gpu.items():
            if (gpu := gpu_named(device)) is None:  # Pascal says little of a GPU bought today
                continue
            plentiful = "train" in path.parts and "H" in rows[0]
            add_sample(gpu, rows, _neusight, sample // 8 if plentiful else sample)
    for gpu, stem in AICONFIGURATOR.items():
        rows = read_csv(next((DATA / "aiconfigurator").glob(f"{stem}_gemm16*")))
        # Most rows have the few tokens of inference. Training has thousands.
        add_sample(gpu, [row for row in rows if int(row["m"]) < 512], _bf16_product, sample)
        add_sample(gpu, [row for row in rows if int(row["m"]) >= 512], _bf16_product, 3 * sample)
    return dict(found)


def launch_seconds() -> dict[str, float]:
    """By operator, the least that it takes from Python with no profiler, on the median host."""
    by_operator = defaultdict(list)
    for path in sorted((DATA / "neusight/kernels/train").rglob("*.csv.gz")):
        rows = read_csv(path)
        by_operator[rows[0]["OPName"]].append(min(float(row["Latency"]) for row in rows) / 1e3)
    return {name: statistics.median(seconds) for name, seconds in by_operator.items()}


def _neusight(row: dict[str, str]) -> Row:
    name = row["OPName"]
    if name in ("bmm", "linear"):
        b, m, k, n = (int(row[key]) for key in "BMNK")  # N is the inner dimension
        kernel = _product("fp32", 4, *((b, m) if name == "bmm" else (1, b * m)), n, k)
    else:
        kernel = (
            _convolution(row) if name == "conv" else _vector(name, int(row["B"]), int(row["H"]))
        )
    return Row(kernel, float(row["Latency"]) / 1e3, name)


def _bf16_product(row: dict[str, str]) -> Row:
    kernel = _product("half", 2, 1, int(row["m"]), int(row["n"]), int(row["k"]))
    return Row(kernel, float(row["latency"]) / 1e3, "")


def _product(units: str, item: int, b: int, m: int, n: int, k: int) -> ModelledKernel:
    moved = item * b * (m * k + k * n + m * n)
    return ModelledKernel(KernelModel("matmul", units), matmul.MatmulSizes(b, m, n, k, moved))


def _vector(name: str, rows: int, width: int) -> ModelledKernel:
    elements = rows * width
    if name in ("softmax", "ln"):
        variant = "layer_norm" if name == "ln" else "softmax" if width <= 1024 else "wide_softmax"
        stream = memory.MemoryBoundSizes(8 * elements, elements, 1, rows, 4 * width)
    else:
        variant = "transcendental" if name in _TRANSCENDENTAL else "elementwise"
        stream = memory.MemoryBoundSizes((12 if name in _BINARY else 8) * elements, elements)
    return ModelledKernel(KernelModel("memory", variant=variant), stream)


def _convolution(row: dict[str, str]) -> ModelledKernel:
    keys = (
        "B",
        "Input_Channel",
        "Output_Channel",
        "Kernel_Szie",
        "Input_Size",
        "Stride",
        "Padding",
    )
    batch, inputs, outputs, taps, size, stride, padding = (int(row[key]) for key in keys)
    out = (size + 2 * padding - taps) // stride + 1
    shapes = ((size, size), (out, out), (taps, taps), (stride, stride), (1, 1))
    conv = Convolution(("forward",), batch, inputs, outputs, 1, *shapes, False, False, False)
    variant, sizes = convolution.describe(conv, "forward", 4, "fp32", gpu=True)
    return ModelledKernel(KernelModel("convolution", "fp32", variant), sizes)


@cache
def collective_timings(gpu: str) -> dict[tuple[str, int], list[tuple[int, float]]]:
    """Bytes and seconds, by collective and ranks. Of 16-bit elements, as gradients may be."""
    found = defaultdict(list)
    for row in read_csv(next((DATA / "aiconfigurator").glob(f"{AICONFIGURATOR[gpu]}_nccl*"))):
        if row["nccl_dtype"] == "half":
            key = row["op_name"].replace("alltoall", "all_to_all"), int(row["num_gpus"])
            found[key].append((2 * int(row["message_size"]), float(row["latency"]) / 1e3))
    return dict(found)

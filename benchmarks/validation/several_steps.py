"""Reads public timings of steps on several GPUs, and predicts each one."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import neusight_steps
from gpu_timings import DATA, read_csv
from recorded import recorded

from steplab.core.setup import Setup
from steplab.predict.kernels import HardwareCosts
from steplab.predict.prediction import Prediction
from steplab.predict.recorded_step import Recording
from steplab.predict.step import StepSimulator
from steplab.predict.step.cluster import nodes_for
from steplab.sim.hardware.files import load_profile

_GPT = f"{Path(__file__).with_name('megatron_gpt.py')}:workload"
_MEGATRON = {"precision": "fp16", "recompute": True, "clip_norm": 1.0}
_VTRAIN_NETWORK_GBPS = 12.5  # its simulator's default of 800 Gb/s for a node


class Step(NamedTuple):
    label: tuple[object, ...]
    measured: float
    """Milliseconds, or for NVIDIA's tables a ratio of throughputs."""
    predicted: float

    @property
    def error(self) -> float:
        return self.predicted / self.measured - 1


@cache
def _simulator(hardware: str, changes: tuple[tuple[str, Any], ...]) -> StepSimulator:
    profile = load_profile(hardware)
    sheet = msgspec.structs.replace(profile.datasheet, **dict(changes))
    return StepSimulator(HardwareCosts(msgspec.structs.replace(profile, datasheet=sheet)))


def predicted(
    recording: Recording, hardware: str, sheet: dict[str, Any] | None = None, **keys: Any
) -> Prediction:
    """Ignores memory: these steps did run, and their frameworks keep fewer buffers than steplab."""
    simulator = _simulator(hardware, tuple((sheet or {}).items()))
    setup = Setup.read(keys)
    setup = msgspec.structs.replace(setup, nodes=nodes_for(simulator.costs.profile, setup.ranks))
    return simulator.step(recording, setup, memory_limit=10**15)


def _even(prefix: str, layers: int, pp: int) -> dict[str, Any]:
    """Megatron gives every stage the same number of layers."""
    cuts = [f"{prefix}.{layers // pp * stage}" for stage in range(1, pp)]
    return {"pp": pp, "schedule": "1f1b", "prefetch": 0, "cuts": cuts} if cuts else {}


def neusight() -> Iterator[Step]:
    for row in read_csv(DATA / "neusight" / "steps.csv"):
        if row["parallel"]:
            dp = 4 if row["parallel"] == "dp4" else 1
            recording = neusight_steps.recording(row | {"batch": str(int(row["batch"]) // dp)})
            hardware = neusight_steps.hardware(row)[0]
            keys = {"dp": dp, "allreduce": "single", **_even("transformer.h", 36, 4 // dp)}
            step = predicted(recording, hardware, mode="forward-backward", **keys)
            label = (hardware, row["parallel"], row["batch"])
            yield Step(label, float(row["measured_ms"]), step.step_ms)


@cache
def _gpt(hidden: int, heads: int, layers: int, seq_len: int, batch: int) -> Recording:
    arg = {"hidden": hidden, "heads": heads, "layers": layers, "seq_len": seq_len}
    return recorded(_GPT, arg=arg, batch=batch, **_MEGATRON)


def vtrain_prediction(row: dict[str, str], hardware: str) -> Prediction:
    sizes = ("hidden size", "attention heads", "# layers", "sequence length", "micro batch")
    recording = _gpt(*(int(row[key]) for key in sizes))
    dp, pp = int(row["data parallelism"]), int(row["pipeline parallelism"])
    keys = {"dp": dp, "accum": int(row["global batch"]) // (dp * recording.batch)}
    keys |= {"allreduce": "single", **_MEGATRON, **_even("layers", int(row["# layers"]), pp)}
    return predicted(recording, hardware, {"network_gbps": _VTRAIN_NETWORK_GBPS}, **keys)


def vtrain(file: str, hardware: str) -> Iterator[Step]:
    keys = ("hidden size", "# layers", "data parallelism", "pipeline parallelism", "micro batch")
    for row in read_csv(DATA / "vtrain" / file):
        label = tuple(int(row[key]) for key in (*keys, "global batch"))
        step = vtrain_prediction(row, hardware)
        yield Step(label, float(row["iteration time (ms)"]), step.step_ms)


class _Run(NamedTuple):
    table: str
    hardware: str
    precision: str
    seq_len: int
    batch: int
    accum: int
    gpus: int
    throughput: float


def bert_scaling() -> Iterator[Step]:
    """Each run's throughput over that of the same series on its fewest GPUs."""
    bases: dict[tuple[object, ...], tuple[_Run, float]] = {}
    for run in _bert_runs():
        recording = _bert(run.precision, run.seq_len, run.batch)
        sheet = {"per_node": 16} if "DGX-2" in run.table else {}
        # Pretraining reduces once, after the last micro-batch. Fine-tuning overlaps.
        keys = {"allreduce": "buckets" if "tuning" in run.table else "single"}
        step = predicted(recording, run.hardware, sheet, dp=run.gpus, accum=run.accum, **keys)
        rate = run.gpus * run.accum / step.step_ms
        base, base_rate = bases.setdefault(run[:5], (run, rate))
        if run is not base:
            label = (run.table, run.precision, run.seq_len, run.batch, base.gpus, run.gpus)
            yield Step(label, run.throughput / base.throughput, rate / base_rate)


@cache
def _bert(precision: str, seq_len: int, batch: int) -> Recording:
    arg = {"seq_len": seq_len, "attention": "eager"}
    return recorded(
        "bert_pretraining", arg=arg, batch=batch, precision=precision, optimizer="adamw-fused"
    )


def _bert_runs() -> Iterator[_Run]:
    folder = DATA / "nvidia"
    for path in sorted(folder.glob("bert_[1-5]_*.csv")):
        a100 = "a100" in path.name
        task = (
            "tuning" if "tuning" in path.name else "nodes" if "node" in path.name else "pretraining"
        )
        table = f"DGX {'A100' if a100 else '1'} {task}"
        for row in read_csv(path):
            for mixed in (False, True):
                yield _Run(
                    table,
                    "a100-sxm-80" if a100 else "v100-sxm",
                    "fp16" if mixed else "tf32" if a100 else "fp32",
                    int(row.get("Sequence length", 384)),
                    *_batch_and_accum(row, mixed),
                    int(row.get("GPUs") or int(row["Nodes"]) * int(row["GPUs / node"])),
                    _throughput(row, mixed),
                )
    for row in read_csv(folder / "bert_v100_throughput.csv"):
        for precision in ("fp32", "fp16"):
            sizes = int(row["seq_len"]), int(row[f"batch_{precision}"]), 1, int(row["gpus"])
            throughput = float(row[f"seq_per_s_{precision}"])
            yield _Run(row["system"], "v100-sxm", precision, *sizes, throughput)


def _batch_and_accum(row: dict[str, str], mixed: bool) -> tuple[int, int]:
    """The tables have typos (126 for 128, 18 for 8), so only their accumulated batch is trusted."""

    def value(start: str) -> int | None:
        cells = [cell for title, cell in row.items() if title.startswith(start)]
        return int(cells[0].split("and")[mixed]) if cells else None

    batch, total, accum = map(value, ("Batch size", "Accumulated", "Accumulation"))
    if total:
        batch = 1 << (batch - 1).bit_length()
        return batch, total // batch
    return batch // (accum or 1), accum or 1


def _throughput(row: dict[str, str], mixed: bool) -> float:
    titles = [t for t in row if "Throughput" in t and "peedup" not in t]
    return float(row[next(t for t in titles if ("mixed" in t.lower()) == mixed)])

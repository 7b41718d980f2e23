"""Computes the shared host overheads from public traces: pool_overheads.py [FOLDER].

Hosts and profilers differ in speed by several times, and a long trace says no more about other
hosts than a short one. So all jobs have equal weight, and an operator's overhead is the median over
the jobs. For a job that lacks the operator, its overhead is estimated from that job's general
speed. Otherwise an operator would look slow merely because only a slow host ran it.
"""

import sys
from pathlib import Path

import numpy as np
from gpu_timings import launch_seconds

from steplab.predict.step.host import SHARED
from steplab.sim.hardware.overheads import (
    KINDS,
    VERSION,
    OperatorOverheads,
    Overheads,
    TrimmedMean,
    encode_overheads,
)
from steplab.trace.command import analyse_files

# Every job that trains on an NVIDIA GPU in a steady state. Left out: first steps and inference,
# traces with events sampled away, the 2020 profiler, and the same job with another loader.
JOBS = [
    "hta/df_index_resolver",
    "hta/nccl_parser_config",
    "hta/negative_queue_length_values_check",
    "hta/ns_resolution_trace",
    "kineto/resnet50_num_workers_0",
    "param/dlrm_kineto",
    "param/linear_kineto.json.gz",
    "param/resnet_kineto.json.gz",
]
_OPERATORS = {"conv": "conv2d", "ln": "layer_norm"}
_FEWEST = 3
_FLOOR_US = 1.0  # added before logarithms, as a mean may be zero


def pooled(jobs: list[Overheads]) -> Overheads:
    names = sorted({name for job in jobs for name in job.operators if _is_general(name)})
    found: dict[str, dict[str, TrimmedMean]] = {}
    for kind in KINDS:
        means = [[getattr(job.operators.get(name), kind, None) for job in jobs] for name in names]
        counts = np.array([[mean.count if mean else 0 for mean in row] for row in means])
        times = np.array([[mean.us if mean else 0 for mean in row] for row in means])
        logs = np.ma.masked_where(counts < _FEWEST, np.log(times + _FLOOR_US))
        for name, log, count in zip(names, _polished(logs), counts.sum(1), strict=True):
            if log is not np.ma.masked:
                us = round(max(0.0, float(np.exp(log)) - _FLOOR_US), 2)
                found.setdefault(name, {})[kind] = TrimmedMean(us, int(count))
    operators = {name: OperatorOverheads(**found[name]) for name in sorted(found)}
    return Overheads(version=VERSION, traces=sum(job.traces for job in jobs), operators=operators)


def without_profiler(overheads: Overheads) -> Overheads:
    """A profiler slows the host by more than a trace shows. NeuSight timed some of the same
    operators on tiny tensors without one, and all overheads shrink by the median ratio."""
    ratios = []
    for name, seconds in launch_seconds().items():
        costs = overheads.operators.get(f"aten::{_OPERATORS.get(name, name)}", OperatorOverheads())
        means = [costs.t1, costs.t2, costs.t3, costs.t4]
        if all(means):
            ratios.append(seconds * 1e6 / sum(mean.us for mean in means))
    factor = float(np.median(ratios))
    print(f"without a profiler, {len(ratios)} operators take {factor:.2f} of their traced time")

    def scaled(costs: OperatorOverheads) -> OperatorOverheads:
        means = {kind: mean for kind in KINDS if (mean := getattr(costs, kind))}
        return OperatorOverheads(
            **{kind: TrimmedMean(round(m.us * factor, 2), m.count) for kind, m in means.items()}
        )

    operators = {name: scaled(costs) for name, costs in overheads.operators.items()}
    return Overheads(version=VERSION, traces=overheads.traces, operators=operators)


def _is_general(name: str) -> bool:
    """One job's own functions and annotations mean nothing to another."""
    return name.startswith(("aten::", "torch::autograd::Acc")) or name[-9:-1] == "Backward"


def _polished(logs: np.ma.MaskedArray) -> np.ma.MaskedArray:
    """Tukey's median polish of [operator, job]: each operator's value on the median job."""
    operators = np.ma.median(logs, 1)
    for _ in range(10):
        jobs = np.ma.median(logs - operators[:, None], 0)
        operators = np.ma.median(logs - (jobs - np.ma.median(jobs)), 1)
    return operators


def main() -> None:
    default = Path(__file__).parents[2] / "shared" / "data" / "traces"
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else default
    overheads = pooled([analyse_files([folder / job], print).overheads for job in JOBS])
    overheads = without_profiler(overheads)
    SHARED.write_bytes(encode_overheads(overheads))
    print(f"{len(overheads.operators)} operators from {overheads.traces} traces: {SHARED}")


if __name__ == "__main__":
    main()

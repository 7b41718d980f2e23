"""Runs the measurements of a calibration in worker processes, and builds the profile from them."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from msgspec.structs import replace

from steplab.predict.calibrate.workers import CalibrationWorkers
from steplab.predict.kernels import signature
from steplab.predict.kernels.fitting import fit_collective, fit_operators
from steplab.predict.kernels.neighbours import samples_of
from steplab.predict.operators import Operator
from steplab.predict.recorded_step import RecordedCall, Recording
from steplab.run.processes.launcher import WorkerGroup
from steplab.sim.hardware.datasheet import Datasheet, datasheets
from steplab.sim.hardware.peaks import gpu_named
from steplab.sim.hardware.processor import CpuProfile, CpuRates, TimedOperators
from steplab.sim.hardware.profile import (
    COLLECTIVES,
    VERSION,
    HardwareProfile,
    LatencyAndBandwidth,
    NodeLinks,
)
from steplab.trace import analyse_files
from steplab.ui.numbers import plural

Notice = Callable[[str], None]


class CalibrationEffort(NamedTuple):
    name: str
    probes: int
    """The largest number of random networks to record."""
    operators_s: float
    """The seconds allowed for recording them, and again for timing their operators with each number
    of threads."""
    rounds: int
    sizes: list[int]
    """The sizes of the transfers to time, in bytes."""
    most_ranks: int


QUICK = CalibrationEffort("quick", 18, 3.5, 5, [64, 2**16, 2**20, 2**23], 2)
FULL = CalibrationEffort("full", 84, 30, 25, [64, *(4**power for power in range(6, 14))], 8)
_VARIATIONS: dict[str, list[dict[str, Any]]] = {
    "cpu": [*[{}] * 9, {"precision": "amp-bf16"}, {"channels_last": True, "clip_norm": 1.0}],
    "cuda": [
        *({"precision": name} for name in ("fp32", "amp-fp16", "tf32", "amp-fp16")),
        {"precision": "amp-fp16", "channels_last": True},
    ],
}
"""The setups to record the random networks in. Each network gets the next one."""
_DISTURBED = (
    "other processes used the cores during the calibration, so predicted times will be too long; "
    "run `steplab calibrate` again on an idle machine"
)


class Calibration:
    def __init__(
        self,
        workers: CalibrationWorkers,
        machine: dict[str, str],
        effort: CalibrationEffort,
        notice: Notice,
    ) -> None:
        self._workers, self._machine, self._effort, self._notice = workers, machine, effort, notice
        self._lines: dict[str, dict[int, list[LatencyAndBandwidth]]] = {}
        self._disturbed = False

    def run(self) -> HardwareProfile:
        """Raises CaseFailed."""
        profile = self._measure_gpu() if self._workers.device == "cuda" else self._measure_cpu()
        when = datetime.now(UTC).isoformat(timespec="seconds")
        about = {"date": when, "effort": self._effort.name}
        if self._disturbed:
            about["warning"] = _DISTURBED
        links = (
            NodeLinks("measured", self._lines, "timed between ranks")
            if self._lines
            else NodeLinks()
        )
        return replace(profile, links=links, machine=self._machine | about)

    def _rank_counts(self, devices: int) -> list[int]:
        return sorted({min(2**power, devices, self._effort.most_ranks) for power in range(4)})

    def _measure_cpu(self) -> HardwareProfile:
        cores = int(self._machine["cores"])
        with self._workers.worker_group(cores) as worker_group:
            (idle,), (library,) = (
                worker_group.call("idle_bytes"),
                worker_group.call("library_bytes"),
            )
        host_bound, random_ops = self._record_probes()
        # If two numbers of ranks give each rank the same threads, the smaller number is kept.
        by_count = {cores // ranks: ranks for ranks in reversed(self._rank_counts(cores))}
        rates = {
            n: self._measure_rates(n, by_count[n], host_bound, random_ops)
            for n in sorted(by_count, reverse=True)
        }
        if cores == 1:
            self._time_ranks(1, 2)
        sheet = Datasheet(
            memory_gib=round(psutil.virtual_memory().total / 2**30, 2),
            memory_gbps=rates[cores].gbps,
            fp32_tflops=_rounded(rates[cores].gflops / 1000),
            multiprocessors=cores,
        )
        return HardwareProfile(
            version=VERSION,
            name=self._machine["name"],
            device="cpu",
            datasheet=sheet,
            processor=CpuProfile(rates=rates, library_bytes=library),
            threads=cores,
            idle_bytes=idle,
        )

    def _record_probes(self) -> tuple[list[Recording], list[Operator]]:
        self._notice("recording small test networks")
        variations, random_ops = _VARIATIONS[self._workers.device], []
        with self._workers.worker_group() as worker_group:
            (host_bound,) = worker_group.call("record_host_bound")
            deadline = time.monotonic() + self._effort.operators_s
            for number in range(self._effort.probes):
                # the first 6 cover every kind of network
                if number >= 6 and time.monotonic() > deadline:
                    break
                random_ops += worker_group.call(
                    "record_random_probe", number, variations[number % len(variations)]
                )
        return host_bound, _distinct(filter(None, random_ops))

    def _measure_rates(
        self, threads: int, ranks: int, host_bound: list[Recording], random_ops: list[Operator]
    ) -> CpuRates:
        self._notice(f"timing operators on {plural(threads, 'thread')}")
        with self._workers.worker_group(threads) as worker_group:
            (peaks,) = worker_group.call("peaks")
            (steps,) = worker_group.call("time_host_bound", 2 * self._effort.rounds)
            own, reference_us = self._time(worker_group, _distinct(host_bound))
            timed, reference_us = self._time(worker_group, random_ops, reference_us)
            peaks = {
                name: max(rate, peaks[name]) for name, rate in worker_group.call("peaks")[0].items()
            }
        seconds = {signature(op): each for op, each in own}
        passes = [(r, r.first.calls, step[0]) for r, step in zip(host_bound, steps, strict=True)]
        updates = [(r, r.update, step[1]) for r, step in zip(host_bound, steps, strict=True)]
        gflops, gbps = _rounded(peaks["fp32"]), _rounded(peaks["memory"])
        slowdown, contention = self._time_ranks(threads, ranks) if ranks > 1 else (1.0, None)
        return CpuRates(
            gflops=gflops,
            gbps=gbps,
            fresh_gbps=_rounded(peaks["fresh"]),
            pass_call_us=_call_us(passes, seconds),
            update_call_us=_call_us(updates, seconds),
            slowdown={ranks: slowdown},
            contention=contention,
            reference_us=_rounded(reference_us),
            samples=samples_of([*own, *timed], gflops, gbps),
        )

    def _time(
        self, worker_group: WorkerGroup, ops: list[Operator], known_us: float | None = None
    ) -> tuple[list[tuple[Operator, float]], float]:
        found: TimedOperators = worker_group.call(
            "time_operators", ops, self._effort.operators_s, known_us
        )[0]
        self._disturbed |= found.disturbed
        pairs = zip(ops, found.seconds, strict=False)
        return [(op, seconds) for op, seconds in pairs if seconds], found.reference_us

    def _time_ranks(self, threads: int, ranks: int) -> tuple[float, float]:
        """Times the collectives. Returns the profile's `slowdown` and `contention` for
        these ranks."""
        self._notice(f"timing transfers between {ranks} ranks")
        sizes = self._effort.sizes
        if self._workers.device == "cuda":
            sizes = [*sizes, 8 * sizes[-1]]
        with self._workers.worker_group(threads, ranks) as worker_group:
            for kind in COLLECTIVES:
                seconds = worker_group.call("transfers", kind, sizes)[0]
                if all(seconds):
                    count = 2 if kind == "send" else ranks
                    lines = fit_collective(kind, count, zip(sizes, seconds, strict=True), 2)
                    self._lines.setdefault(kind, {})[count] = lines
            slowdown, contention = worker_group.call("interference", self._effort.rounds)[0]
        return _rounded(max(1.0, slowdown)), _rounded(min(contention, 2.0))

    def _measure_gpu(self) -> HardwareProfile:
        _, random_ops = self._record_probes()
        self._notice("timing operators and the host's overheads")
        threads = int(self._machine["cores"])
        with (
            self._workers.worker_group(threads) as worker_group,
            tempfile.TemporaryDirectory() as folder,
        ):
            (idle,), (properties,), (peaks,) = (
                worker_group.call(n) for n in ("idle_bytes", "gpu_properties", "peaks")
            )
            trace = Path(folder, "probes.json")
            worker_group.call("trace_host_bound", self._effort.rounds, str(trace))
            overheads = analyse_files([trace], self._notice).overheads
            timed, _ = self._time(worker_group, random_ops)
        counts = self._rank_counts(properties["per_node"])[1:]
        by_count = {ranks: self._time_ranks(max(1, threads // ranks), ranks) for ranks in counts}
        profile = HardwareProfile(
            version=VERSION,
            name=self._machine["name"],
            device="cuda",
            datasheet=_gpu_sheet(self._machine["name"], properties, peaks),
            overheads=overheads,
            slowdown={ranks: slowdown for ranks, (slowdown, _) in by_count.items()},
            contention=by_count[counts[-1]][1] if counts else None,
            idle_bytes=idle,
        )
        return fit_operators(profile, timed)


def _gpu_sheet(name: str, properties: dict[str, Any], peaks: dict[str, float]) -> Datasheet:
    """The vendor's datasheet if steplab has it, else one made of the best measured rates."""
    if known := gpu_named(name):
        return replace(datasheets()[known], **properties)

    def with_units(kind: str) -> float | None:
        return _rounded(peaks[kind] / 1000) if peaks[kind] > 1.2 * peaks["fp32"] else None

    return Datasheet(
        memory_gbps=_rounded(peaks["memory"]),
        fp32_tflops=_rounded(peaks["fp32"] / 1000),
        tf32_tflops=with_units("tf32"),
        half_tflops=with_units("half"),
        **properties,
    )


def _distinct(recordings: Iterable[Recording]) -> list[Operator]:
    ops = (op for each in recordings for op in each.operators if op.is_work)
    return list({signature(op): op for op in ops}.values())


def _call_us(
    parts: Sequence[tuple[Recording, list[RecordedCall], float]], seconds: dict[str, float]
) -> float:
    """The host's microseconds for each call: the measured time, minus that of the operators."""
    unexplained = []
    for recording, calls, measured in parts:
        each = [seconds.get(signature(op), 0.0) for op in recording.operators]
        unexplained.append((measured - sum(each[call.operator] for call in calls)) / len(calls))
    return _rounded(max(0.0, statistics.fmean(unexplained)) * 1e6)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")

"""The measurements of a calibration, in their order."""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from msgspec.structs import replace

from steplab.flows.calibrate.rig import Rig
from steplab.flows.trace import analyse_files
from steplab.launch.local import Team
from steplab.report.numbers import plural
from steplab.simulate.kernels import signature
from steplab.simulate.kernels.fitting import fit_collective, fit_operators
from steplab.simulate.kernels.neighbours import samples_of
from steplab.spec.datasheet import Datasheet, datasheets
from steplab.spec.hardware import COLLECTIVES, VERSION, Line, Links, Profile
from steplab.spec.operators import Operator
from steplab.spec.peaks import gpu_named
from steplab.spec.processor import Processor, Rates, Timed
from steplab.spec.recording import Call, Recording

Notice = Callable[[str], None]


class Effort(NamedTuple):
    name: str
    probes: int
    """The most that are drawn."""
    operators_s: float
    """For recording them, and again for timing their operators with each number of threads."""
    turns: int
    sizes: list[int]
    """Of transfers."""
    most_ranks: int


QUICK = Effort("quick", 18, 3.5, 5, [64, 2**16, 2**20, 2**23], 2)
FULL = Effort("full", 84, 30, 25, [64, *(4**power for power in range(6, 14))], 8)
_VARIATIONS: dict[str, list[dict[str, Any]]] = {
    "cpu": [*[{}] * 9, {"precision": "amp-bf16"}, {"channels_last": True, "clip_norm": 1.0}],
    "cuda": [
        *({"precision": name} for name in ("fp32", "amp-fp16", "tf32", "amp-fp16")),
        {"precision": "amp-fp16", "channels_last": True},
    ],
}
"""The setups that the probes take in turn."""
_CROWDED = "other work took the cores meanwhile, so the profile is too slow; calibrate again"


class Calibration:
    def __init__(self, rig: Rig, machine: dict[str, str], effort: Effort, notice: Notice) -> None:
        self._rig, self._machine, self._effort, self._notice = rig, machine, effort, notice
        self._lines: dict[str, dict[int, list[Line]]] = {}
        self._crowded = False

    def run(self) -> Profile:
        """Raises CaseFailed."""
        profile = self._of_gpu() if self._rig.device == "cuda" else self._of_cpu()
        when = datetime.now(UTC).isoformat(timespec="seconds")
        about = {"date": when, "effort": self._effort.name}
        if self._crowded:
            about["warning"] = _CROWDED
        links = Links("measured", self._lines, "timed between ranks") if self._lines else Links()
        return replace(profile, links=links, machine=self._machine | about)

    def _rank_counts(self, devices: int) -> list[int]:
        return sorted({min(2**power, devices, self._effort.most_ranks) for power in range(4)})

    def _of_cpu(self) -> Profile:
        cores = int(self._machine["cores"])
        with self._rig.team(cores) as team:
            (idle,), (library,) = team.call("idle_bytes"), team.call("library_bytes")
        narrow, drawn = self._probes()
        # From the most ranks down, so that where two counts leave equal threads the fewer stay.
        crowds = {cores // ranks: ranks for ranks in reversed(self._rank_counts(cores))}
        rates = {n: self._rates(n, crowds[n], narrow, drawn) for n in sorted(crowds, reverse=True)}
        if cores == 1:
            self._between(1, 2)
        sheet = Datasheet(
            memory_gib=round(psutil.virtual_memory().total / 2**30, 2),
            memory_gbps=rates[cores].gbps,
            fp32_tflops=_rounded(rates[cores].gflops / 1000),
            multiprocessors=cores,
        )
        return Profile(
            version=VERSION,
            name=self._machine["name"],
            device="cpu",
            datasheet=sheet,
            processor=Processor(rates=rates, library_bytes=library),
            threads=cores,
            idle_bytes=idle,
        )

    def _probes(self) -> tuple[list[Recording], list[Operator]]:
        self._notice("recording the probes")
        variations, drawn = _VARIATIONS[self._rig.device], []
        with self._rig.team() as team:
            (narrow,) = team.call("record_narrow")
            deadline = time.monotonic() + self._effort.operators_s
            for number in range(self._effort.probes):
                if number >= 6 and time.monotonic() > deadline:  # by then each kind has come
                    break
                drawn += team.call("record_drawn", number, variations[number % len(variations)])
        return narrow, _distinct(filter(None, drawn))

    def _rates(
        self, threads: int, ranks: int, narrow: list[Recording], drawn: list[Operator]
    ) -> Rates:
        self._notice(f"timing operators on {plural(threads, 'thread')}")
        with self._rig.team(threads) as team:
            (peaks,) = team.call("peaks")
            (steps,) = team.call("time_narrow", 2 * self._effort.turns)
            own, yardstick_us = self._time(team, _distinct(narrow))
            timed, yardstick_us = self._time(team, drawn, yardstick_us)
            peaks = {name: max(rate, peaks[name]) for name, rate in team.call("peaks")[0].items()}
        seconds = {signature(op): each for op, each in own}
        passes = [(r, r.first.calls, step[0]) for r, step in zip(narrow, steps, strict=True)]
        updates = [(r, r.update, step[1]) for r, step in zip(narrow, steps, strict=True)]
        gflops, gbps = _rounded(peaks["fp32"]), _rounded(peaks["memory"])
        slowdown, contention = self._between(threads, ranks) if ranks > 1 else (1.0, None)
        return Rates(
            gflops=gflops,
            gbps=gbps,
            fresh_gbps=_rounded(peaks["fresh"]),
            pass_call_us=_call_us(passes, seconds),
            update_call_us=_call_us(updates, seconds),
            slowdown={ranks: slowdown},
            contention=contention,
            yardstick_us=_rounded(yardstick_us),
            samples=samples_of([*own, *timed], gflops, gbps),
        )

    def _time(
        self, team: Team, ops: list[Operator], known_us: float | None = None
    ) -> tuple[list[tuple[Operator, float]], float]:
        found: Timed = team.call("time_operators", ops, self._effort.operators_s, known_us)[0]
        self._crowded |= found.crowded
        pairs = zip(ops, found.seconds, strict=False)
        return [(op, seconds) for op, seconds in pairs if seconds], found.yardstick_us

    def _between(self, threads: int, ranks: int) -> tuple[float, float]:
        """Times the transfers. Returns the slowdown and the contention."""
        self._notice(f"timing {ranks} ranks together")
        sizes = self._effort.sizes
        if self._rig.device == "cuda":
            sizes = [*sizes, 8 * sizes[-1]]
        with self._rig.team(threads, ranks) as team:
            for kind in COLLECTIVES:
                seconds = team.call("transfers", kind, sizes)[0]
                if all(seconds):
                    count = 2 if kind == "send" else ranks
                    lines = fit_collective(kind, count, zip(sizes, seconds, strict=True), 2)
                    self._lines.setdefault(kind, {})[count] = lines
            slowdown, contention = team.call("crowding", self._effort.turns)[0]
        return _rounded(max(1.0, slowdown)), _rounded(min(contention, 2.0))

    def _of_gpu(self) -> Profile:
        _, drawn = self._probes()
        self._notice("timing operators and the host")
        threads = int(self._machine["cores"])
        with self._rig.team(threads) as team, tempfile.TemporaryDirectory() as folder:
            (idle,), (card,), (peaks,) = (team.call(n) for n in ("idle_bytes", "card", "peaks"))
            trace = Path(folder, "probes.json")
            team.call("trace_narrow", self._effort.turns, str(trace))
            overheads = analyse_files([trace], self._notice).overheads
            timed, _ = self._time(team, drawn)
        counts = self._rank_counts(card["per_node"])[1:]
        crowds = {ranks: self._between(max(1, threads // ranks), ranks) for ranks in counts}
        profile = Profile(
            version=VERSION,
            name=self._machine["name"],
            device="cuda",
            datasheet=_gpu_sheet(self._machine["name"], card, peaks),
            overheads=overheads,
            slowdown={ranks: slowdown for ranks, (slowdown, _) in crowds.items()},
            contention=crowds[counts[-1]][1] if counts else None,
            idle_bytes=idle,
        )
        return fit_operators(profile, timed)


def _gpu_sheet(name: str, card: dict[str, Any], peaks: dict[str, float]) -> Datasheet:
    """The maker's figures where steplab has them, and else the best that were measured."""
    if known := gpu_named(name):
        return replace(datasheets()[known], **card)

    def with_units(kind: str) -> float | None:
        return _rounded(peaks[kind] / 1000) if peaks[kind] > 1.2 * peaks["fp32"] else None

    return Datasheet(
        memory_gbps=_rounded(peaks["memory"]),
        fp32_tflops=_rounded(peaks["fp32"] / 1000),
        tf32_tflops=with_units("tf32"),
        half_tflops=with_units("half"),
        **card,
    )


def _distinct(recordings: Iterable[Recording]) -> list[Operator]:
    ops = (op for each in recordings for op in each.operators if op.is_work)
    return list({signature(op): op for op in ops}.values())


def _call_us(
    parts: Sequence[tuple[Recording, list[Call], float]], seconds: dict[str, float]
) -> float:
    """What the operators leave unexplained of these calls' measured time, for each call."""
    rests = []
    for recording, calls, measured in parts:
        each = [seconds.get(signature(op), 0.0) for op in recording.operators]
        rests.append((measured - sum(each[call.operator] for call in calls)) / len(calls))
    return _rounded(max(0.0, statistics.fmean(rests)) * 1e6)


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")

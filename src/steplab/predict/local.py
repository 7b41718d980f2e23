"""The machine that steplab runs on: its profile, and the times of single operators on it."""

import json
from collections import Counter
from collections.abc import Callable, Sequence

import msgspec
from msgspec.structs import replace

from steplab.core import cache
from steplab.core.case import Case
from steplab.core.errors import CaseFailed, InputError
from steplab.predict.calibrate import saved
from steplab.predict.calibrate.workers import CalibrationWorkers
from steplab.predict.kernels import HardwareCosts, signature
from steplab.predict.kernels.calibrated import CpuCosts
from steplab.predict.operators import Operator
from steplab.predict.recorded_step import Recording
from steplab.run.command import TaskWorkers
from steplab.run.processes.launcher import Launcher
from steplab.sim.hardware.files import load_profile
from steplab.sim.hardware.processor import STEADY, TimedOperators
from steplab.sim.hardware.profile import HardwareProfile

_BUDGET_S = 20.0
_RUNS, _LONGEST_RUN_S = 5, 0.08  # what timing an operator takes, for choosing among them
_MOST_KEPT = 100_000


class _Kept(msgspec.Struct):
    """Microseconds at the pace that the machine had when its yardstick took `yardstick_us`."""

    yardstick_us: float | None
    operators: dict[str, float | None] = {}
    """None for one that cannot be timed."""

    def add(self, operators: list[Operator], found: TimedOperators) -> list[str]:
        """Returns what the user should know."""
        if found.crowded:
            return ["noisy: other work took the cores, so new operators are modelled, not timed"]
        known_us = self.yardstick_us = self.yardstick_us or found.yardstick_us
        if (
            drift := found.yardstick_us / known_us
        ) < 1 / STEADY:  # those were taken in a slow spell
            self.yardstick_us = found.yardstick_us
            self.operators = {name: us and us * drift for name, us in self.operators.items()}
        for op, seconds in zip(operators, found.seconds, strict=False):
            self.operators[signature(op)] = seconds and round(seconds * 1e6, 2)
        self.operators = dict(list(self.operators.items())[-_MOST_KEPT:])
        if 1 / STEADY <= (pace := found.usual_us / known_us) <= STEADY:
            return []
        return [
            f"this machine now takes {pace:.2f} times as long as it did, and the prediction is "
            "for the faster pace; if the change lasts, run `steplab calibrate` again"
        ]


class LocalMachine:
    def __init__(self, notice: Callable[[str], None]) -> None:
        self._notice = notice
        self._profiles: dict[str, HardwareProfile] = {}
        self._kept: dict[str, _Kept] = {}
        self._idle: dict[bytes, int] = {}

    def costs(
        self,
        profile: HardwareProfile,
        case: Case,
        recordings: Sequence[Recording],
        workers: TaskWorkers,
    ) -> tuple[HardwareCosts, list[str]]:
        """Of one case on a calibrated machine, this one or another, and notes on them."""
        idle = self._idle_bytes(case, workers) if profile.processor else 0

        def with_times(timed: dict[str, float]) -> HardwareCosts:
            if profile.processor:
                return CpuCosts(profile, case.setup, recordings, timed, idle)
            return HardwareCosts(replace(profile, timed=profile.timed | timed))

        costs = with_times({})
        notes = [f"calibration: {warning}"] if (warning := profile.machine.get("warning")) else []
        if case.hardware is None and workers.controls.time_operators:
            timed, more = self._timed(case, recordings, costs, workers)
            return with_times(timed), notes + more
        if profile.processor and case.setup.threads not in profile.processor.rates:
            notes.append(f"it was not calibrated with {case.setup.threads} threads, so is scaled")
        return costs, notes

    def _idle_bytes(self, case: Case, workers: TaskWorkers) -> int:
        """What a worker holds before it builds the model. Libraries differ by hundreds of MB."""
        pickled = workers.objects.get(case.workload)
        key = msgspec.json.encode([case.loads, case.arg, case.size, case.setup.env, pickled])
        if key not in self._idle:
            with CalibrationWorkers(
                workers.launcher, "cpu", case.setup.env
            ).worker_group() as worker_group:
                (self._idle[key],) = worker_group.call("idle_bytes", case, pickled)
        return self._idle[key]

    def profile(self, case: Case, workers: TaskWorkers) -> HardwareProfile:
        """The saved one; without one, that of a quick calibration. Raises CaseFailed."""
        key = json.dumps([case.setup.device, sorted(case.setup.env.items())])
        if key not in self._profiles:
            rig = _rig(case, workers)
            machine = rig.machines()[rig.device]
            try:
                self._profiles[key] = load_profile(saved.default_path(machine))
            except InputError:
                self._profiles[key] = self._calibrate(rig, machine)
        return self._profiles[key]

    def _calibrate(self, rig: CalibrationWorkers, machine: dict[str, str]) -> HardwareProfile:
        from steplab.predict.calibrate.measure import QUICK, Calibration

        self._notice(
            "this machine has no profile yet, so it is measured for about 20 s; "
            "`steplab calibrate` makes a better one"
        )
        # A case's variables may change the kernels, and the profile is for all cases.
        chosen = {key: value for key, value in rig.env.items() if key.endswith("_VISIBLE_DEVICES")}
        with Launcher() as launcher:  # without the libraries that the cases have imported
            plain = CalibrationWorkers(launcher, rig.device, chosen)
            profile = Calibration(plain, machine, QUICK, lambda _: None).run()
        try:
            saved.save(profile, saved.default_path(machine))
        except InputError as error:
            self._notice(f"{error}; set STEPLAB_CACHE to a folder that can keep the profile")
        return profile

    def _timed(
        self,
        case: Case,
        recordings: Sequence[Recording],
        costs: HardwareCosts,
        workers: TaskWorkers,
    ) -> tuple[dict[str, float], list[str]]:
        """Microseconds by signature, and notes. `costs` tell which operators matter most."""
        setup, profile = case.setup, costs.profile
        threads = (setup.threads or 1) if profile.device == "cpu" else 1
        key = json.dumps(["operators", profile.machine, threads, setup.env], sort_keys=True)
        if key not in self._kept:
            rates = profile.processor and not setup.env and profile.processor.rates.get(threads)
            self._kept[key] = cache.read(key, _Kept) or _Kept(rates.yardstick_us if rates else None)
        kept, notes = self._kept[key], []
        if wanted := _worth_timing(recordings, costs, kept.operators):
            try:
                with _rig(case, workers).worker_group(threads) as worker_group:
                    (found,) = worker_group.call(
                        "time_operators", wanted, _BUDGET_S, kept.yardstick_us
                    )
            except CaseFailed as failure:
                notes.append(f"its operators could not be timed ({failure}), so they are modelled")
            else:
                notes += kept.add(wanted, found)
                cache.write(key, kept)
        return {name: us for name, us in kept.operators.items() if us is not None}, notes


def _rig(case: Case, workers: TaskWorkers) -> CalibrationWorkers:
    return CalibrationWorkers(workers.launcher, case.setup.device or "cpu", case.setup.env)


def _worth_timing(
    recordings: Sequence[Recording], costs: HardwareCosts, known: dict[str, float | None]
) -> list[Operator]:
    """As many of the costliest as the budget allows, in the order in which the step runs them."""
    runs = Counter(each.operators[call.operator] for each in recordings for call in each.step(2))
    works = {signature(op): op for op in runs if op.is_work}
    chosen, left = set(), _BUDGET_S
    for name in sorted(works, key=lambda n: -runs[works[n]] * costs.operator(works[n]).seconds):
        if (left := left - _RUNS * min(costs.operator(works[name]).seconds, _LONGEST_RUN_S)) < 0:
            break
        chosen.add(name)
    return [op for name, op in works.items() if name in chosen and name not in known]

"""The `calibrate` command: chooses the device, measures it and saves the profile."""

from collections.abc import Callable
from pathlib import Path

from steplab.core.errors import InputError
from steplab.predict.calibrate import saved
from steplab.predict.calibrate.workers import CalibrationWorkers
from steplab.run.processes.launcher import Launcher
from steplab.sim.hardware.profile import HardwareProfile
from steplab.trace import check_output_path


def calibrate(
    device: str | None, quick: bool, output: Path | None, notice: Callable[[str], None]
) -> tuple[HardwareProfile, Path]:
    """The profile, and where it was saved. Raises InputError or CaseFailed."""
    output = output and output.expanduser()
    check_output_path(output, saved.is_profile, "a calibrated profile")
    with Launcher() as launcher:
        machines = CalibrationWorkers(launcher, "cpu").machines()
        device = device or ("cuda" if "cuda" in machines else "cpu")
        if device not in machines:
            raise InputError("device cuda needs a GPU, but torch finds none here; try --device cpu")
        path = output or saved.default_path(machines[device])
        saved.check_writable(path)
        from steplab.predict.calibrate.measure import FULL, QUICK, Calibration

        effort = QUICK if quick else FULL
        profile = Calibration(
            CalibrationWorkers(launcher, device), machines[device], effort, notice
        ).run()
    saved.save(profile, path)
    return profile, path

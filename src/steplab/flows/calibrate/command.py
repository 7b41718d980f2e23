"""What `calibrate` does."""

from collections.abc import Callable
from pathlib import Path

from steplab.flows.calibrate import saved
from steplab.flows.calibrate.rig import Rig
from steplab.flows.trace import require_room
from steplab.launch.local import Launcher
from steplab.spec.errors import InputError
from steplab.spec.hardware import Profile


def calibrate(
    device: str | None, quick: bool, output: Path | None, notice: Callable[[str], None]
) -> tuple[Profile, Path]:
    """The profile, and where it was saved. Raises InputError or CaseFailed."""
    output = output and output.expanduser()
    require_room(output, saved.is_profile, "a calibrated profile")
    with Launcher() as launcher:
        machines = Rig(launcher, "cpu").machines()
        device = device or ("cuda" if "cuda" in machines else "cpu")
        if device not in machines:
            raise InputError("device cuda needs a GPU, and torch finds none here; try device cpu")
        path = output or saved.default_path(machines[device])
        saved.check_writable(path)
        from steplab.flows.calibrate.measure import FULL, QUICK, Calibration  # scipy is slow

        effort = QUICK if quick else FULL
        profile = Calibration(Rig(launcher, device), machines[device], effort, notice).run()
    saved.save(profile, path)
    return profile, path

"""How far off a predicted step may be, from the validation in docs/validation.md."""

from collections.abc import Iterable
from functools import cache

import msgspec

from steplab.predict.prediction import OperatorCost
from steplab.sim.hardware.datasheet import FOLDER
from steplab.sim.hardware.profile import ErrorRange, HardwareProfile

FILE = FOLDER / "errors.json"
_MATTERS = 0.25  # the share of the compute time from which a kind of work sets the range


@cache
def validated() -> dict[str, ErrorRange]:
    """`fp32` and `amp` are of GPUs that were measured, `datasheet` of those that were not, and
    `several` of steps on more than one. `cpu_timed` and `cpu_modelled` are of a calibrated CPU.
    The scripts in benchmarks/validation write them."""
    return msgspec.json.decode(FILE.read_bytes(), type=dict[str, ErrorRange])


def error_range(
    profile: HardwareProfile, operators: Iterable[OperatorCost], ranks: int = 1
) -> ErrorRange | None:
    """The span of all the validations that are like this step. None if there is none."""
    if "step" in profile.errors or not (profile.device == "cuda" or profile.processor):
        return profile.errors.get("step")
    operators = list(operators)
    least = _MATTERS * sum(op.total_ms for op in operators)
    if profile.processor:
        modelled = sum(op.total_ms for op in operators if op.source != "timed")
        return validated().get("cpu_modelled" if modelled > least else "cpu_timed")
    guessed = sum(op.total_ms for op in operators if op.source in ("datasheet", "fallback"))
    plain = sum(op.total_ms for op in operators if op.kind == "matmul" and op.dtype == "float32")
    convolutions = sum(op.total_ms for op in operators if op.kind == "convolution")
    kinds = ["fp32" if plain > least > convolutions else "amp"]
    kinds += ["datasheet"] * (guessed > 2 * least) + ["several"] * (ranks > 1)
    ranges = [validated()[kind] for kind in kinds if kind in validated()]
    if not ranges:
        return None
    return ErrorRange(
        min(each.low for each in ranges),
        max(each.high for each in ranges),
        sum(each.cases for each in ranges),
        "; ".join(each.basis for each in ranges),
    )

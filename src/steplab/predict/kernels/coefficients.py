"""Fills in the coefficients that a profile lacks with those of a typical GPU."""

from steplab.core.errors import InputError
from steplab.predict.kernels import attention, convolution, matmul, memory
from steplab.predict.kernels.device import ModelledDevice
from steplab.sim.hardware.datasheet import Datasheet
from steplab.sim.hardware.profile import PARTS, HardwareProfile, TypicalGpu

_START = {
    "matmul": matmul.START,
    "convolution": convolution.START,
    "attention": attention.START,
    "memory": memory.START,
}


def device_of(profile: HardwareProfile, typical: TypicalGpu) -> ModelledDevice:
    gpu, parts = profile.device == "cuda", {}
    for name in PARTS:
        start = _START[name.partition("_")[0]]
        own = profile.parts[name].coefficients if name in profile.parts else {}
        if zero := [key for key, value in own.items() if key in start and value <= 0]:
            raise InputError(
                f"hardware {profile.name}: coefficient {zero[0]} of {name} must be above 0"
            )
        parts[name] = start | (_typical(name, profile, typical) if gpu else {}) | own
    return ModelledDevice(profile.datasheet, parts, gpu)


def _typical(part: str, profile: HardwareProfile, typical: TypicalGpu) -> dict[str, float]:
    found, sheet = dict(typical.parts.get(part, {})), profile.datasheet
    if sheet.watts and part in typical.power:
        scale, exponent, most = typical.power[part]
        found["efficiency"] = min(scale * watts_per_tflops(sheet, part) ** exponent, most)
    return found


def watts_per_tflops(sheet: Datasheet, part: str) -> float:
    """TF32 counts as 16 bits here, because it keeps the tensor cores just as busy."""
    return (sheet.watts or 0) * 1e12 / sheet.flops("fp32" if part.endswith("fp32") else "half")

"""Estimates what fits in memory beside the checked setup."""

from steplab.check.worker.inputs import CheckInputs
from steplab.core import machine
from steplab.train.meters import meter_for


def reference_precision(inputs: CheckInputs, parameters: int) -> str:
    """`fp64` if a reference in fp64 fits, else `fp32`. Activations are not counted."""
    # Each step's weights and gradients are kept, and there is an optimizer in fp64 and one in fp32.
    on_host = 4 * parameters * (2 * inputs.step_count + 1 + 12)
    on_gpu = 24 * parameters  # weights and gradients, in fp32 and in fp64
    needed = on_gpu if inputs.device.type == "cuda" else on_host
    fits = needed < 0.8 * _free_bytes(inputs) and on_host < 0.8 * machine.available_memory()
    return "fp64" if fits else "fp32"


def micro_batches_that_fit(inputs: CheckInputs, wanted: int, peak_bytes: int) -> int:
    """How many micro-batches can run as one batch in fp64, given the peak memory of one."""
    return max(2, min(wanted, _free_bytes(inputs) // (4 * max(1, peak_bytes))))


def _free_bytes(inputs: CheckInputs) -> int:
    return min(meter_for(inputs.device.type).free_bytes(), inputs.controls.memory_limit or 2**63)

"""Looks up a GPU's peak rates in its datasheet, by the name that torch reports for it."""

import re

from steplab.sim.hardware.datasheet import Datasheet, datasheets


def gpu_named(gpu: str) -> str | None:
    """steplab's name for it, such as `h100-sxm`. None for a MIG slice, or an unknown one."""
    known = (name for name, sheet in datasheets().items() if re.search(sheet.pattern or "$^", gpu))
    return None if "MIG" in gpu else next(known, None)


def _datasheet(gpu: str) -> Datasheet | None:
    return datasheets().get(gpu_named(gpu) or "")


def peak_bandwidth(gpu: str) -> float | None:
    """Bytes/s of one whole GPU's memory, or None when it is not known."""
    sheet = _datasheet(gpu)
    return sheet.memory_gbps * 1e9 if sheet else None


def peak_flops(gpu: str, precision: str) -> float | None:
    """FLOP/s of one whole GPU in that precision, or None when it is not known.

    For fp8 it is the bf16 peak, because attention and the output head still compute in bf16.
    """
    sheet = _datasheet(gpu)
    if sheet is None and re.search(r"\bA100\b", gpu) and "MIG" not in gpu:
        sheet = datasheets()["a100-sxm-80"]  # its boards differ only in their memory
    return sheet.peak(precision) if sheet else None

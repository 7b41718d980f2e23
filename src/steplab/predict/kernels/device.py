"""The input of every kernel model: a datasheet, and the coefficients of each family of kernels."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from steplab.sim.hardware.datasheet import Datasheet

Number = Any
"""A float or an array. While fitting, the models compute the times of many kernels at once."""


class ModelledDevice(NamedTuple):
    sheet: Datasheet
    parts: Mapping[str, Mapping[str, float]]
    gpu: bool

    @property
    def cycles(self) -> float:
        """Per second, summed over the multiprocessors."""
        return self.sheet.multiprocessors * self.sheet.clock_mhz * 1e6

    def stream(self, moved: Number) -> Number:
        """The seconds to read and write these bytes in order. Small sizes come partly from the
        cache."""
        memory = self.parts["memory"]
        cached = self.sheet.cache_mb * 1e6 * memory["cache_share"] + 1
        hits = 1 / (1 + (moved / cached) ** 3)
        seconds = moved / (self.sheet.memory_gbps * 1e9 * memory["efficiency"])
        return seconds * (1 - hits + hits / memory["cache_speedup"])


def slower_of(first: Number, second: Number, overlap: float = 4) -> Number:
    """A smooth maximum, for two activities that overlap. A larger `overlap` is nearer to `max`."""
    return (first**overlap + second**overlap) ** (1 / overlap)

"""The setups that a plan chooses among. A key that the user gave takes only the given values."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from steplab.core.case import Case
from steplab.core.errors import InputError
from steplab.core.sharders import SHARDERS
from steplab.run.cases.matrix import Axis, Matrix
from steplab.run.tasks import Task

MOST_DEVICES, MOST_SAMPLES, _MOST_GIVEN = 10**6, 10**10, 1000
_APART = 1.5
"""Of two micro-batch sizes that differ by less than this factor, only one is recorded."""
_PIPELINE_KEYS = ("schedule", "loops", "loop_batch", "prefetch", "cuts")


@dataclass(frozen=True)
class DeviceLayout:
    """A way to use the devices. Everything is fixed except the micro-batch size."""

    task: Task
    case: Case
    """Its `batch` is the workload's usual one."""
    share: int
    """The samples of a step on each replica."""
    sizes: list[int]
    """The micro-batch sizes worth trying, in rising order. Each divides `share`."""

    def at(self, batch: int) -> Case:
        total = self.share * self.case.setup.dp
        return self.case.changed(
            {"batch": batch, "accum": self.share // batch, "global_batch": total}
        )

    def changed(self, **keys: Any) -> "DeviceLayout":
        return dataclasses.replace(self, case=self.case.changed(keys))


class SearchSpace:
    """Raises InputError when no setup has this global batch on these devices."""

    def __init__(self, given: Matrix, devices: int) -> None:
        _check(given, devices)
        self._given, self.devices = given, devices
        self.global_batch: int = given.axes["global_batch"].values[0]
        self._splits = [
            (devices // pp, pp) for pp in _divisors(devices) if self._allows(devices // pp, pp)
        ]
        if not self._splits:
            raise InputError(self._why_none())

    def fixes(self, *keys: str) -> bool:
        return any(self._values(key) for key in keys)

    def matrices(self) -> list[Matrix]:
        """Cases to resolve, one for each split of the devices, for `layouts` to start from."""
        rest = self._given.without("batch", "accum", "global_batch", "dp", "pp")
        return [
            rest.overridden(Matrix({"dp": Axis([dp], ""), "pp": Axis([pp], "")}))
            for dp, pp in self._splits
        ]

    def layouts(self, tasks: Sequence[Task]) -> list[DeviceLayout]:
        """The simplest first."""
        chosen: set[int] = set()
        layouts: list[DeviceLayout] = []
        for task in sorted(tasks, key=lambda task: task.case.setup.pp):
            dp = task.case.setup.dp
            sizes = self._sizes(dp)
            if not self.fixes("batch", "accum"):
                sizes = _thinned(sizes, chosen)
                chosen.update(sizes)
            layouts += self._variants(DeviceLayout(task, task.case, self.global_batch // dp, sizes))
        return layouts

    def _variants(self, layout: DeviceLayout) -> Iterator[DeviceLayout]:
        setup = layout.case.setup
        yield layout
        if setup.sharder and not self.fixes("sharder"):
            yield from (layout.changed(sharder=name) for name in SHARDERS if name != setup.sharder)
        elif setup.dp > 1 and not self.fixes("shard"):
            yield layout.changed(shard="fsdp")

    def _values(self, key: str) -> list[Any]:
        axis = self._given.axes.get(key)
        return [value for value in axis.values if value is not None] if axis else []

    def _admits(self, key: str, value: int) -> bool:
        return value in (self._values(key) or [value])

    def _allows(self, dp: int, pp: int) -> bool:
        wants_pipeline = self.fixes(*_PIPELINE_KEYS) and not self.fixes("pp", "dp")
        if wants_pipeline and pp == 1:
            return False
        return self._admits("dp", dp) and self._admits("pp", pp) and bool(self._sizes(dp))

    def _sizes(self, dp: int) -> list[int]:
        share, spare = divmod(self.global_batch, dp)
        return [
            size
            for size in ([] if spare else _divisors(share))
            if self._admits("batch", size) and self._admits("accum", share // size)
        ]

    def _why_none(self) -> str:
        keys = [key for key in ("batch", "accum", "dp", "pp", *_PIPELINE_KEYS) if self.fixes(key)]
        given = " and ".join(f"{key} {','.join(map(str, self._values(key)))}" for key in keys)
        return (
            f"no setup with {given} has dp × pp = {self.devices} devices and batch × accum × dp = "
            f"{self.global_batch} samples; change those flags, or leave them out"
        )


def _check(given: Matrix, devices: int) -> None:
    for key, what in (("workload", "a workload"), ("global_batch", "a global batch")):
        if key not in given.axes or None in given.axes[key].values:
            raise InputError(
                f"plan needs {what}, as in: steplab plan resnet18 --devices 8 --global-batch 256"
            )
    if given.selection or "against" in given.axes:
        raise InputError(f"plan takes one workload and no `{[*given.selection, 'against'][0]}`")
    for key, axis in given.axes.items():
        unlike = key.partition(".")[0] in ("workload", "global_batch", "size", "arg", "mode")
        if unlike and len(axis.values) > 1:
            raise InputError(
                f"plan compares ways to do the same work, so it takes one {key}; run it once for "
                "each"
            )
    if devices > MOST_DEVICES or given.axes["global_batch"].values[0] > MOST_SAMPLES:
        raise InputError(
            f"too large to plan: the limits are {MOST_DEVICES:,} devices and a global batch of "
            f"{MOST_SAMPLES:,}"
        )
    if given.count() > _MOST_GIVEN:
        raise InputError(
            f"the comma lists make {given.count():,} setups, but plan takes at most "
            f"{_MOST_GIVEN:,}; shorten them"
        )


def _divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if not number % each]
    return sorted({*small, *(number // each for each in small)})


def _thinned(sizes: list[int], elsewhere: set[int]) -> list[int]:
    """Drops sizes that are too close. Prefers those of other layouts, to reuse their recordings."""
    kept: list[int] = []
    for size in sorted(sizes, key=lambda size: (size not in elsewhere, -size)):
        if all(max(size, other) >= _APART * min(size, other) for other in kept):
            kept.append(size)
    return sorted(kept)

"""A check's findings in words."""

from collections.abc import Iterator, Sequence

from steplab.check.findings import percent
from steplab.check.resolution import Resolution
from steplab.check.result import Difference
from steplab.check.tolerances import TensorVerdict
from steplab.core.case import Case
from steplab.core.controls import CHECKING, Controls
from steplab.run.cases.command_line import command_line
from steplab.ui.numbers import plural

_MOST_NAMED = 5


def worst(faults: Sequence[TensorVerdict]) -> list[Difference]:
    """Each tensor once, from the earliest step, those furthest beyond their tolerance first."""
    found: dict[tuple[str, str], Difference] = {}
    for verdict in sorted(faults, key=_rank):
        found.setdefault((verdict.reading.kind, verdict.reading.name), difference(verdict))
    return list(found.values())[:_MOST_NAMED]


def first_fault(faults: Sequence[TensorVerdict]) -> TensorVerdict:
    return min(faults, key=_rank)


def _rank(verdict: TensorVerdict) -> tuple[int, float]:
    return verdict.reading.step, -verdict.excess


def difference(verdict: TensorVerdict) -> Difference:
    reading = verdict.reading
    relative = bool(reading.scale) and not verdict.negligible and not reading.defect
    tolerance = verdict.tolerance
    if reading.error.size <= tolerance:  # so it was the factor test that it failed
        tolerance = min(tolerance, verdict.factor_tolerance)
    return Difference(
        kind=reading.kind,
        name=reading.name,
        step=reading.step,
        error=reading.error.size / reading.scale if relative else None,
        tolerance=tolerance / reading.scale if relative else None,
        what=_what(verdict, tolerance),
    )


def _what(verdict: TensorVerdict, tolerance: float) -> str:
    reading, error = verdict.reading, verdict.reading.error
    if reading.defect:
        return reading.defect
    if verdict.negligible or not reading.scale:
        return f"of norm {error.size:.2g}, where it should be zero"
    allowed = f"noise allows {percent(tolerance / reading.scale)}"
    if error.across < 0.3 * abs(error.along):
        factor = 1 + error.along / reading.scale
        size = "zero" if abs(factor) < 1e-6 else f"{factor:.5g} times what it should be"
        return f"{size} ({allowed})"
    return f"off by {percent(error.size / reading.scale)} ({allowed})"


def label(found: Difference) -> str:
    return "the loss" if found.kind == "loss" else f"{found.kind} {found.name}"


def once(found: Difference) -> str:
    return f"{label(found)} was {found.what} once, but not when tried again"


def summary(faults: Sequence[TensorVerdict], origin: str | None) -> str:
    kinds = dict.fromkeys(verdict.reading.kind for verdict in faults)
    counts = {
        kind: len({v.reading.name for v in faults if v.reading.kind == kind}) for kind in kinds
    }
    parts = [
        "the loss" if kind == "loss" else plural(count, kind) for kind, count in counts.items()
    ]
    top = worst(faults)[0]
    text = f"{label(top)} is {top.what} at step {top.step}"
    if sum(counts.values()) > 1:
        text += f"; in all, {' and '.join(parts)} differ"
    return f"{text}; it starts in {origin}" if origin else text


def bias(summary: str, precision: str) -> str:
    return (
        f"{summary}. Plain eager PyTorch makes the same error in {precision} however its roundings "
        "fall, so look for code that depends on the dtype or on autocast"
    )


def sight_notes(seen: Resolution, kind: str, precision: str) -> Iterator[str]:
    if seen.factors_only and not seen.blind:
        yield f"the resolution is that of a wrong factor; noise in {precision} hides other errors"
    if seen.left_to_fp64:
        count = plural(len(seen.left_to_fp64), kind)
        yield f"{count} drowned in {precision} and were seen in fp64 only ({seen.left_to_fp64[0]})"


def reproduce(case: Case, controls: Controls, is_object: bool) -> str:
    own = {key: getattr(controls, key) for key in ("steps", *CHECKING)}
    return command_line("check", case, is_object, **own)

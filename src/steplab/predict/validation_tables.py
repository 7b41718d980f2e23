"""The errors of `predict --validate`: by case, then by model and by kind of scaling."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.text import Text

from steplab.predict.result import PredictResult
from steplab.predict.validation_result import FIGURES, ErrorSummary, Validation
from steplab.ui.layout import Column, paragraph, table
from steplab.ui.numbers import duration, memory, milliseconds

_LEAST = 0.001
"""Smaller errors count as this much, since one error of zero would make the geometric mean zero."""
_SCALINGS = ("one device", "strong scaling", "weak scaling", "several devices")

Summary = dict[str, ErrorSummary]
"""By figure."""


def summarise(results: Sequence[PredictResult]) -> dict[str, object]:
    """As `--json` prints it. Empty when no case was measured."""
    if not (overall := _summary(results)):
        return {}
    return {"all": overall, "by_model": _by_model(results), "by_scaling": _by_scaling(results)}


def lines(results: Sequence[PredictResult], width: int) -> Iterator[Text]:
    numbered = {number: r.validation for number, r in enumerate(results, 1) if r.validation}
    measured = {number: each for number, each in numbered.items() if each.status == "ok"}
    if not measured:
        return
    yield Text()
    yield from _cases(measured, width)
    if len(measured) > 1:
        yield Text()
        yield from _means(results, width)
    yield paragraph(
        "An error is the predicted value divided by the measured one, minus one. Active time is "
        "the time spent in operators, as the profiler measured it.",
        width,
        "dim",
    )


def remark(result: PredictResult) -> list[str]:
    found = result.validation
    return [f"not measured ({found.status}): {found.reason}"] if found and found.reason else []


def _cases(measured: dict[int, Validation], width: int) -> Iterator[Text]:
    rows = measured.values()
    figures = {
        "step": [duration((each.step_ms or 0) / 1000) for each in rows],
        "active": [milliseconds(each.active_ms) if each.active_ms else "" for each in rows],
        "memory": [memory(each.peak_memory_mb or 0) for each in rows],
    }
    columns = []
    for name, cells in figures.items():
        errors = [getattr(each, f"{name}_error") for each in rows]
        columns += [
            Column(f"measured {name}", cells),
            Column("error", ["" if error is None else f"{error:+.1%}" for error in errors]),
        ]
    return table([Column("#", [str(number) for number in measured])], columns, width)


def _means(results: Sequence[PredictResult], width: int) -> Iterator[Text]:
    groups = [each for each in (_by_model(results), _by_scaling(results)) if len(each) > 1]
    overall = _summary(results)
    rows = [*(row for group in groups for row in group.items()), ("all", overall)]

    def column(title: str, figure: str, field: str) -> Column:
        cells = (summary.get(figure) for _, summary in rows)
        return Column(title, [f"{getattr(each, field):.1%}" if each else "" for each in cells])

    columns = [
        Column("cases", [str(summary["step"].cases) for _, summary in rows]),
        *(column(figure, figure, "geometric_mean") for figure in FIGURES),
        column("mean step", "step", "mean"),
        column("worst step", "step", "worst"),
    ]
    names = Column("geometric-mean error", [name[-28:] for name, _ in rows], left=True)
    return table([names], columns, width)


def _summary(results: Sequence[PredictResult]) -> Summary:
    summary = {}
    for figure in FIGURES:
        errors = (getattr(result.validation, f"{figure}_error", None) for result in results)
        if sizes := [abs(error) for error in errors if error is not None]:
            summary[figure] = ErrorSummary(
                cases=len(sizes),
                geometric_mean=statistics.geometric_mean(max(_LEAST, size) for size in sizes),
                mean=statistics.fmean(sizes),
                worst=max(sizes),
            )
    return summary


def _grouped(results: Sequence[PredictResult], names: Sequence[str]) -> dict[str, Summary]:
    groups = defaultdict(list)
    for result, name in zip(results, names, strict=True):
        groups[name].append(result)
    return {name: summary for name, group in groups.items() if (summary := _summary(group))}


def _by_model(results: Sequence[PredictResult]) -> dict[str, Summary]:
    return _grouped(results, [result.workload for result in results])


def _by_scaling(results: Sequence[PredictResult]) -> dict[str, Summary]:
    found = _grouped(results, scalings(results))
    return {name: found[name] for name in _SCALINGS if name in found}


def scalings(results: Sequence[PredictResult]) -> list[str]:
    """Strong scaling if the run also has the same global batch on one device. Weak scaling if it
    has one replica's share of that batch on one device."""
    single = {
        (r.workload, repr(r.arg), r.setup.global_batch) for r in results if r.setup.ranks == 1
    }

    def kind(result: PredictResult) -> int:
        setup, model = result.setup, (result.workload, repr(result.arg))
        if setup.ranks == 1:
            return 0
        if (*model, setup.global_batch) in single:
            return 1
        return 2 if (*model, (setup.global_batch or 0) // setup.dp) in single else 3

    return [_SCALINGS[kind(result)] for result in results]

"""A run's results for the terminal: what its cases share, a row for each, then the remarks."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from msgspec.structs import asdict
from rich.text import Text

from steplab.report import bench, check, night_cases, pipeline, predict, profile, validation
from steplab.report.layout import Column, end_of, fits, paragraph, printable, table
from steplab.spec.case import TABLES
from steplab.spec.nightly import NightlyResult
from steplab.spec.results import (
    BenchResult,
    CheckResult,
    PlanResult,
    PredictResult,
    ProfileResult,
    Result,
)
from steplab.spec.setup import USUAL

_FIGURES: dict[type, tuple[Callable[[Any], list[Column]], Callable[[Any], Iterator[str]]]] = {
    BenchResult: (bench.columns, bench.legend),
    CheckResult: (check.columns, check.legend),
    NightlyResult: (night_cases.columns, night_cases.legend),
    PlanResult: (predict.columns, predict.legend),
    PredictResult: (predict.columns, predict.legend),
    ProfileResult: (profile.columns, profile.legend),
}
_ALWAYS_SAID = ("device", "precision", "batch", "threads")
_SHORT_TITLES = {"global_batch": "global"}
_MOST_PLANS = 4


def lines(results: Sequence[Result], width: int) -> Iterator[Text]:
    if not results:
        return
    keys = [flat_keys(result) for result in results]
    varying = varying_keys(keys)
    columns_of, legend_of = _FIGURES[type(results[0])]
    statuses = [Column("status", [result.status for result in results], left=True)]
    plans = {number: result.plan for number, result in enumerate(results, 1) if result.plan}
    predicted = isinstance(results[0], PredictResult)
    columns = [
        *(key_column(key, keys) for key in varying),
        *(statuses if _statuses_tell(results) else []),
        *columns_of(results),
        *(pipeline.columns(results) if len(plans) > _MOST_PLANS and not predicted else []),
    ]
    heading, names = shared_keys(keys[0], varying), _labels(results)
    if len({result.workload for result in results}) == 1 and not fits(names, columns, width):
        heading, names = f"{results[0].workload}: {heading}", names[:-1]
    yield paragraph(heading, width, "dim")
    yield from table(names, columns, width)
    yield from predict.details([r for r in results if isinstance(r, PredictResult)], width)
    yield from validation.lines([r for r in results if isinstance(r, PredictResult)], width)
    remarks = [paragraph(text, width) for text in _remarks(results)]
    remarks += _details(results, width)
    remarks += [paragraph(text, width, "dim") for text in legend_of(results)]
    if remarks:
        yield Text()
        yield from remarks
    for number, plan in plans.items() if len(plans) <= _MOST_PLANS else ():
        yield Text()
        yield from pipeline.lines(plan, width, f"#{number} " if len(results) > 1 else "")
    yield from profile.analyses([r for r in results if isinstance(r, ProfileResult)], width)


def labels(results: Sequence[Result]) -> list[str]:
    """Each case's workload, with the keys that tell it from the others."""
    keys = [flat_keys(result) for result in results]
    varying = varying_keys(keys)
    usual = USUAL | {"size": "full"}

    def telling(own: dict[str, Any]) -> Iterator[str]:
        for key in varying:
            if key != "global_batch" and own.get(key) not in (None, usual.get(key)):
                yield f"{key.removeprefix('arg.')}={show(own[key])}"

    names = [end_of(result.workload) for result in results]
    return [" ".join([name, *telling(own)]) for name, own in zip(names, keys, strict=True)]


def flat_keys(result: Result) -> dict[str, Any]:
    """Everything that says which case this is, but for the workload, by its name in a sweep."""
    keys: dict[str, Any] = {"size": result.size, "arg": result.arg, **asdict(result.setup)}
    flat: dict[str, Any] = {}
    if isinstance(result, PredictResult) and result.hardware:
        flat["hardware"] = result.hardware
        if result.setup.device == "cuda":
            del keys["threads"]
    for key, value in keys.items():
        entries = value.items() if key in TABLES else None
        flat |= {key: value} if entries is None else {f"{key}.{k}": v for k, v in entries}
    if result.against and not isinstance(result, NightlyResult):  # always eager
        flat["against"] = " ".join(f"{key}={show(value)}" for key, value in result.against.items())
    return flat


def show(value: Any) -> str:
    """A value as it would be typed."""
    if value is None:
        return "none"
    return str(value).lower() if isinstance(value, bool) else str(value)


def varying_keys(keys: list[dict[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for case in keys for name in case)
    varying = [name for name in names if len({repr(case.get(name)) for case in keys}) > 1]
    if all(case["global_batch"] == case["batch"] for case in keys) and "global_batch" in varying:
        varying.remove("global_batch")
    return varying


def shared_keys(first: dict[str, Any], varying: list[str]) -> str:
    usual = USUAL | {"global_batch": first["batch"], "size": "full"}
    return ", ".join(
        f"{key.removeprefix('arg.')} {show(value)}"
        for key, value in first.items()
        if key not in varying
        and value is not None
        and (key in _ALWAYS_SAID or value != usual.get(key))
    )


def key_column(key: str, keys: list[dict[str, Any]]) -> Column:
    values = [case.get(key) for case in keys]
    cells = ["-" if value is None else show(value) for value in values]
    cells = list(map(end_of, cells)) if key in ("cuts", "hardware") else cells
    title = _SHORT_TITLES.get(key, key.removeprefix("arg."))
    return Column(title, cells, left=any(isinstance(value, str) for value in values))


def _labels(results: Sequence[Result]) -> list[Column]:
    names = Column("workload", [end_of(result.workload) for result in results], left=True)
    numbers = Column("#", [str(number) for number in range(1, len(results) + 1)])
    return [numbers, names] if len(results) > 1 else [names]


def _remarks(results: Sequence[Result]) -> Iterator[str]:
    """Each reason and note once, after the numbers of the cases that it is about."""
    cases: dict[str, list[int]] = defaultdict(list)
    for number, result in enumerate(results, 1):
        said = [f"{result.status}: {result.reason}"] * bool(result.reason)
        said += validation.remark(result) if isinstance(result, PredictResult) else []
        for text in said + result.notes:
            cases[text].append(number)
    for text, numbers in cases.items():
        yield f"#{_runs_of(numbers)} {text}" if len(results) > 1 else text


def _statuses_tell(results: Sequence[Result]) -> bool:
    return isinstance(results[0], CheckResult | NightlyResult) or not all(
        result.ok for result in results
    )


def _details(results: Sequence[Result], width: int) -> Iterator[Text]:
    for number, own in enumerate(results, 1):
        result = own.check if isinstance(own, NightlyResult) else own
        if isinstance(result, CheckResult):
            label = f"#{number} " if len(results) > 1 else ""
            yield from (paragraph(label + text, width) for text in check.details(result))
            if result.reproduce:  # on one line, to be copied
                yield Text(printable(f"{label}again: {result.reproduce}"))


def _runs_of(numbers: list[int]) -> str:
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in spans)

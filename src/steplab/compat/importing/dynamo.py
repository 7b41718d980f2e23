"""Converts the CSV rows of one run of PyTorch's dynamo benchmarks (the harness) to results.

With accuracy rows, they become a run of `nightly`. Performance rows alone become a run of `bench`,
which does not claim that the results were checked.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from steplab.bench import BenchResult
from steplab.check import CheckResult
from steplab.compat.dynamo.csv_file import DynamoRow
from steplab.compat.dynamo.file_names import RULE, UNKNOWN, FileLabels, precision_on
from steplab.compat.expected.file import STATUSES
from steplab.core.case import Case
from steplab.core.result import Result
from steplab.core.setup import Setup
from steplab.track import NightlyResult

_NOTE = "imported from the dynamo harness; steplab did not check or time it"
_ZERO = "the harness wrote zero, which means failure"

_Model = tuple[FileLabels, str, str]


def results_of(rows: Iterable[DynamoRow], notice: Callable[[str], None]) -> list[Result]:
    """The results, sorted so that the order of the rows does not matter."""
    accuracy_rows: dict[_Model, list[DynamoRow]] = {}
    timings: dict[_Model, list[DynamoRow]] = {}
    for row in rows:
        own = (timings if row.accuracy is None else accuracy_rows).setdefault(_model(row), [])
        # The harness appends a row when a model is run again. A failure's row has no batch size.
        old = [each for each in own if None in (each.batch, row.batch) or each.batch == row.batch]
        if any(each != row for each in old):
            notice(f"{row.name} has several rows for the same test; the last counts")
        own[:] = [*(each for each in own if each not in old), row]
    if not accuracy_rows:
        return [_bench(row) for model in sorted(timings) for row in _by_batch(timings[model])]
    return [
        result
        for model in sorted({*accuracy_rows, *timings})
        for result in _nights(accuracy_rows.get(model, []), timings.get(model, []))
    ]


def _model(row: DynamoRow) -> _Model:
    precision = precision_on(row.labels.precision, row.labels.device)
    return row.labels._replace(precision=precision), row.name, row.tag


def _by_batch(rows: list[DynamoRow]) -> list[DynamoRow]:
    return sorted(rows, key=lambda row: row.batch or 0)


def _case(row: DynamoRow, batch: int | None) -> Case:
    labels = _model(row)[0]
    setup = Setup(
        device=labels.device or UNKNOWN,
        precision=labels.precision or UNKNOWN,
        compile=labels.compile or UNKNOWN,
        mode=labels.mode or UNKNOWN,
        batch=batch,
        accum=1,
        global_batch=batch,
    )
    arg = {"tag": row.tag} if row.tag else {}
    against = {} if labels.compile == "none" else {"compile": "none"}
    return Case(workload=row.name, setup=setup, arg=arg, against=against)


def _failed(timing: DynamoRow) -> bool:
    figures = timing.figures
    return not figures.get("speedup", figures.get("abs_latency"))


def _figures(timing: DynamoRow) -> dict[str, Any]:
    if _failed(timing):
        return {}
    figures = timing.figures
    step_ms, peak_gb = figures.get("abs_latency") or None, figures.get("dynamo_peak_mem")
    return {
        "speedup": figures.get("speedup"),
        "step_ms": step_ms,
        "samples_per_s": 1000 * timing.batch / step_ms if timing.batch and step_ms else None,
        "compile_s": figures.get("compilation_latency"),
        "memory_ratio": figures.get("compression_ratio") or None,
        "peak_memory_mb": round(1000 * peak_gb, 6) if peak_gb else None,
    }


def _bench(timing: DynamoRow) -> BenchResult:
    status, reason = ("error", _ZERO) if _failed(timing) else ("ok", None)
    case = _case(timing, timing.batch)
    return BenchResult.of(case, status, reason=reason, notes=[_NOTE], **_figures(timing))


def _nights(accuracy_rows: list[DynamoRow], timings: list[DynamoRow]) -> Iterator[NightlyResult]:
    """One model's results. Their batch size is the timing's; the accuracy test uses another."""
    worst = next((row for row in accuracy_rows if row.accuracy != "pass"), None)
    for timing in _by_batch(timings):
        same = next((row for row in accuracy_rows if row.batch == timing.batch), None)
        yield _night(timing, same or worst or next(iter(accuracy_rows), None), timing)
    if not timings:
        yield _night(accuracy_rows[0], worst or accuracy_rows[0], None)


def _night(
    row: DynamoRow, accuracy_row: DynamoRow | None, timing: DynamoRow | None
) -> NightlyResult:
    case = _case(row, timing.batch if timing else None)
    check = _check(accuracy_row) if accuracy_row and accuracy_row.accuracy else None
    status, reason = _status(check, timing)
    counts = timing.figures if timing and not _failed(timing) else {}
    if accuracy_row and (check is None or check.status in ("ok", "wrong")):
        counts = accuracy_row.figures | counts
    graphs, breaks = (counts.get(title) for title in ("unique_graphs", "graph_breaks"))
    return NightlyResult.of(
        case,
        status,
        reason=reason,
        notes=[_NOTE],
        suite=row.labels.suite or None,
        checked=bool(check),
        check=check,
        graphs=None if graphs is None else int(graphs),
        graph_breaks=None if breaks is None else int(breaks),
        **(_figures(timing) if timing else {}),
    )


def _check(accuracy_row: DynamoRow) -> CheckResult:
    """The reason starts with the harness's status word, which `export` reads back from there."""
    word = accuracy_row.accuracy or ""
    reason = f"{word} by the dynamo harness's rule, not steplab's"
    case = _case(accuracy_row, accuracy_row.batch)
    return CheckResult.of(case, STATUSES[word.lower()], reason=reason, rule=RULE)


def _status(check: CheckResult | None, timing: DynamoRow | None) -> tuple[str, str | None]:
    """A model that was timed but not checked is inconclusive. The harness counts it as a pass."""
    if check is not None and check.status not in ("ok", "skipped", "inconclusive"):
        return check.status, check.reason
    if timing and _failed(timing):
        return "error", _ZERO
    if check is None:
        return "inconclusive", "the harness has no accuracy result for it"
    if check.status == "skipped" and timing:
        return "inconclusive", "the harness timed it without checking it (pass_due_to_skip)"
    return check.status, None if check.ok else check.reason

"""Compares the results of `check` with an expected-accuracy file, and updates that file."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from steplab.check import CheckResult
from steplab.compat.expected.file import WORDS, Expectation, ExpectedFile
from steplab.compat.expected.result import ExpectedComparison, ExpectedVerdict
from steplab.core.result import Result
from steplab.run.cases import names
from steplab.run.tasks import UNBUILT

_CRASHES = ("error", "oom", "timeout")
_COMPILED = (None, "ok", "wrong", "inconclusive")
"""The statuses with a real count of graph breaks. For any other, PyTorch writes 0."""


def read_expected(path: Path, *, update: bool) -> ExpectedFile:
    """Raises InputError."""
    expected = ExpectedFile(path, may_be_new=update)
    if update:
        expected.check_writable()
    return expected


def compare_with_expected(
    expected: ExpectedFile,
    results: Sequence[Result],
    leaves_out: Callable[[str], bool],
    *,
    update: bool,
) -> ExpectedComparison:
    found = _by_model(results, expected)
    verdicts = [_verdict(name, actual, expected.models.get(name)) for name, actual in found.items()]
    verdicts += [
        _absent(name, row, leaves_out) for name, row in expected.models.items() if name not in found
    ]
    if update:
        # Read again: another part of the suite may have written its rows meanwhile.
        fresh = read_expected(expected.path, update=True)
        for name, actual in found.items():
            fresh.set(name, actual.status or "error", actual.graph_breaks)
        fresh.write()
    ran = any(result.status != "skipped" for result in results)
    passed = ran and (update or not any(verdict.fails for verdict in verdicts))
    return ExpectedComparison(
        file=str(expected.path), passed=passed, updated=update, models=verdicts
    )


def _by_model(results: Sequence[Result], expected: ExpectedFile) -> dict[str, Expectation]:
    """The file has one row for a model, so the model's worst case counts."""
    by_name: dict[str, list[Result]] = defaultdict(list)
    workloads = {result.workload for result in results}
    for result in results:
        name, bare = result.workload, names.bare(result.workload)
        if name not in expected.models and bare in expected.models and bare not in workloads:
            name = bare
        if result.reason != UNBUILT:
            by_name[name].append(result)
    return {
        name: Expectation(
            min((result.status for result in own), key=list(WORDS).index), _graph_breaks(own)
        )
        for name, own in by_name.items()
    }


def _graph_breaks(results: Sequence[Result]) -> int | None:
    compiled = (r.compilation for r in results if isinstance(r, CheckResult) and r.compilation)
    return max((compilation.graph_breaks for compilation in compiled), default=None)


def _verdict(name: str, actual: Expectation, expected: Expectation | None) -> ExpectedVerdict:
    verdict = "new" if expected is None else _compare(actual, expected)
    failed = actual.status not in ("ok", "skipped")
    unexpected_failure = failed and (expected is None or expected.status is None)
    if unexpected_failure and expected is not None:
        verdict = "worse"
    return ExpectedVerdict(
        name=name,
        verdict=verdict,
        fails=unexpected_failure or verdict not in ("same", "new"),
        status=actual.status,
        expected_status=expected.status if expected else None,
        graph_breaks=actual.graph_breaks,
        expected_graph_breaks=expected.graph_breaks if expected else None,
    )


def _compare(actual: Expectation, expected: Expectation) -> str:
    changes = {_status_change(actual.status, expected.status), _breaks_change(actual, expected)}
    return next(word for word in ("worse", "changed", "better", "same") if word in changes)


def _status_change(actual: str | None, expected: str | None) -> str:
    if expected in (None, actual) or (actual in _CRASHES and expected in _CRASHES):
        return "same"
    if actual == "ok":
        return "better"
    worse = expected in ("ok", "skipped", "inconclusive") and _below(actual, expected)
    return "worse" if worse else "changed"


def _below(actual: str | None, expected: str | None) -> bool:
    order: list[str | None] = [*WORDS]
    return order.index(actual) < order.index(expected)


def _breaks_change(actual: Expectation, expected: Expectation) -> str:
    if (
        actual.graph_breaks is None
        or expected.graph_breaks is None
        or expected.status not in _COMPILED
    ):
        return "same"
    if actual.graph_breaks == expected.graph_breaks:
        return "same"
    return "worse" if actual.graph_breaks > expected.graph_breaks else "better"


def _absent(name: str, expected: Expectation, leaves_out: Callable[[str], bool]) -> ExpectedVerdict:
    verdict = "left_out" if leaves_out(name) else "missing"
    if names.is_unbuilt(name):
        verdict = "not_built"
    return ExpectedVerdict(
        name=name,
        verdict=verdict,
        fails=verdict == "missing",
        expected_status=expected.status,
        expected_graph_breaks=expected.graph_breaks,
    )

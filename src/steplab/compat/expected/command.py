"""Holds the results of `check` against an expected-accuracy file, and rewrites that file."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from steplab.check import CheckResult
from steplab.compat.expected.file import WORDS, Expectation, ExpectedFile
from steplab.compat.expected.result import ExpectedVerdict, Gate
from steplab.core.result import Result
from steplab.run.cases import names
from steplab.run.tasks import UNBUILT

_CRASHES = ("error", "oom", "timeout")
_COMPILED = (None, "ok", "wrong", "inconclusive")
"""PyTorch writes 0 graph breaks for any other status, and that is no measurement."""


def read_expected(path: Path, *, update: bool) -> ExpectedFile:
    """Raises InputError."""
    expected = ExpectedFile(path, may_be_new=update)
    if update:
        expected.check_writable()
    return expected


def gate(
    expected: ExpectedFile,
    results: Sequence[Result],
    leaves_out: Callable[[str], bool],
    *,
    update: bool,
) -> Gate:
    found = _found(results, expected)
    verdicts = [_judge(name, now, expected.models.get(name)) for name, now in found.items()]
    verdicts += [
        _absent(name, then, leaves_out)
        for name, then in expected.models.items()
        if name not in found
    ]
    if update:
        # Read again: another part of the suite may have written its rows meanwhile.
        fresh = read_expected(expected.path, update=True)
        for name, now in found.items():
            fresh.set(name, now.status or "error", now.graph_breaks)
        fresh.write()
    ran = any(result.status != "skipped" for result in results)
    passed = ran and (update or not any(verdict.fails for verdict in verdicts))
    return Gate(file=str(expected.path), passed=passed, updated=update, models=verdicts)


def _found(results: Sequence[Result], expected: ExpectedFile) -> dict[str, Expectation]:
    """The file has one row for a model, so of its cases the worst counts."""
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


def _judge(name: str, now: Expectation, then: Expectation | None) -> ExpectedVerdict:
    verdict = "new" if then is None else _compare(now, then)
    unexcused = (then is None or then.status is None) and now.status not in ("ok", "skipped")
    if unexcused and then is not None:
        verdict = "worse"
    return ExpectedVerdict(
        name=name,
        verdict=verdict,
        fails=unexcused or verdict not in ("same", "new"),
        status=now.status,
        expected_status=then.status if then else None,
        graph_breaks=now.graph_breaks,
        expected_graph_breaks=then.graph_breaks if then else None,
    )


def _compare(now: Expectation, then: Expectation) -> str:
    changes = {_status_change(now.status, then.status), _breaks_change(now, then)}
    return next(word for word in ("worse", "changed", "better", "same") if word in changes)


def _status_change(now: str | None, then: str | None) -> str:
    if then in (None, now) or (now in _CRASHES and then in _CRASHES):
        return "same"
    if now == "ok":
        return "better"
    return "worse" if then in ("ok", "skipped", "inconclusive") and _below(now, then) else "changed"


def _below(now: str | None, then: str | None) -> bool:
    order: list[str | None] = [*WORDS]
    return order.index(now) < order.index(then)


def _breaks_change(now: Expectation, then: Expectation) -> str:
    if now.graph_breaks is None or then.graph_breaks is None or then.status not in _COMPILED:
        return "same"
    if now.graph_breaks == then.graph_breaks:
        return "same"
    return "worse" if now.graph_breaks > then.graph_breaks else "better"


def _absent(name: str, then: Expectation, leaves_out: Callable[[str], bool]) -> ExpectedVerdict:
    verdict = "left_out" if leaves_out(name) else "missing"
    if names.is_unbuilt(name):
        verdict = "not_built"
    return ExpectedVerdict(
        name=name,
        verdict=verdict,
        fails=verdict == "missing",
        expected_status=then.status,
        expected_graph_breaks=then.graph_breaks,
    )

"""The figures of `check`, as columns."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from steplab.report.layout import Column
from steplab.report.numbers import duration, memory
from steplab.spec.results import CheckResult

_MOST_REASONS = 5


def columns(results: Sequence[CheckResult]) -> list[Column]:
    def column(title: str, values: list[Any], write: Callable[[Any], str] = str) -> Column:
        return Column(title, ["" if value is None else write(value) for value in values])

    def compiled(field: str) -> list[Any]:
        return [getattr(result.compilation, field, None) for result in results]

    return [
        column("resolution", [r.resolution for r in results], "{:.1e}".format),
        column("error", [r.error for r in results], "{:.1e}".format),
        column("dropout", [r.dropout if r.dropout != "none" else None for r in results]),
        column("sharpened by", [", ".join(r.sharpened) for r in results]),
        column("graphs", compiled("graphs")),
        column("breaks", compiled("graph_breaks")),
        column("captured", compiled("captured"), "{:.0%}".format),
        column("recompiles", compiled("recompiles")),
        column(
            "compiling",
            [r.compilation for r in results],
            lambda c: f"{duration(c.compile_s)} {c.cache}",
        ),
        column("memory", [r.peak_memory_mb if r.compilation else None for r in results], memory),
    ]


def details(result: CheckResult) -> Iterator[str]:
    """Lines that belong to one case."""
    for each in result.worst if len(result.worst) > 1 else ():
        yield f"{each.kind} {each.name}".strip() + f": {each.what}"
    reasons = result.compilation.break_reasons if result.compilation else {}
    for reason, count in list(reasons.items())[:_MOST_REASONS]:
        yield f"graph break ×{count}: {reason}"


def legend(results: Sequence[CheckResult]) -> Iterator[str]:
    if any(result.resolution for result in results):
        yield (
            "Resolution: the smallest relative error in one gradient that would have been caught. "
            "Error: the median gradient's."
        )

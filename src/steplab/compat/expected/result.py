"""The comparison of `check`'s results with an expected-accuracy file."""

import msgspec


class ExpectedVerdict(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    verdict: str
    """same, worse, better, changed, new, missing, left_out or not_built."""
    fails: bool = False
    status: str | None = None
    expected_status: str | None = None
    graph_breaks: int | None = None
    expected_graph_breaks: int | None = None


class ExpectedComparison(msgspec.Struct, frozen=True, kw_only=True):
    file: str
    passed: bool
    updated: bool
    models: list[ExpectedVerdict]
    """Compared with the file as it was before any update."""

"""Adds the checked setup's peak memory, compile statistics and plans to its result."""

from contextlib import suppress

from msgspec.structs import replace

from steplab.check.result import CheckResult
from steplab.check.trials import TrialRunner
from steplab.core.errors import CaseFailed


def add_costs(runner: TrialRunner, result: CheckResult) -> None:
    first = runner.costs[0]
    compilation = first.compilation
    result.compilation = compilation
    result.peak_memory_mb = round(max(rank.peak_bytes for rank in runner.costs) / 1e6, 1)
    result.adopt(first.plan)
    result.add_layout(first.layout)
    if compilation and not compilation.graphs:
        result.notes.append("torch.compile captured no graph, so only eager code was checked")
    if compilation and compilation.captured is None:
        with suppress(CaseFailed):  # the status does not depend on this figure
            share = runner.worker_group.call("captured")[0]
            result.compilation = replace(compilation, captured=share)

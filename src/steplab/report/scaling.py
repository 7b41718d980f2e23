"""Scaling efficiency, which compares cases and so is worked out when a run is read."""

from collections import defaultdict

from steplab.spec.results import BenchResult
from steplab.store.store import Record


def with_scaling(records: list[Record]) -> list[Record]:
    """Fills in the efficiency of cases that were asked for alike but for `dp` and `nodes`."""
    families: dict[bytes, list[BenchResult]] = defaultdict(list)
    for record in records:
        if isinstance(record.result, BenchResult) and record.result.ok:
            family = record.request.changed({"dp": 1, "nodes": 1})
            families[family.identity()].append(record.result)
    for results in families.values():
        if len({result.setup.dp for result in results}) > 1:
            base = _per_replica(min(results, key=lambda result: result.setup.dp))
            for result in results:
                result.scaling_efficiency = _per_replica(result) / base
    return records


def _per_replica(result: BenchResult) -> float:
    return (result.samples_per_s or 0.0) / result.setup.dp

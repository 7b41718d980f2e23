"""Converts the BERT scan's throughputs to results of the bundled sweep `bert-scan`.

The BERT scan is a set of shell scripts that time NVIDIA's BERT pretraining at several precisions
and numbers of GPUs.
"""

from collections.abc import Iterable
from statistics import median

from steplab.bench import BenchResult, with_scaling
from steplab.compat.importing.scan_lines import Throughput
from steplab.core.case import Case
from steplab.core.result import Result
from steplab.core.setup import Setup
from steplab.store.store import StoredResult

_SEQ_LEN = {1: 128, 2: 512}
_GLOBAL_BATCH = {1: 65_536, 2: 32_768}
_PRECISIONS = {"fp16": "amp-fp16", "fp32": "fp32"}
_NOTE = "imported from the BERT scan; steplab did not check or time it"
_DERIVED = "the step time is derived from the throughput, with {} accumulation"


def results_of(lines: Iterable[Throughput], accum: int | None) -> list[Result]:
    """If several launches measured one case, its result is their median."""
    rates: dict[tuple[str, int, int, int], list[float]] = {}
    for line in sorted(lines):
        rates.setdefault(line[:4], []).append(line.per_second)
    note = _DERIVED.format("the given" if accum else "the recipe's")
    results = [_result(_case(*launch, accum), own, note) for launch, own in rates.items()]
    # Accumulation varies with the number of GPUs, so ignore it when grouping cases for scaling.
    with_scaling([StoredResult("", each.case().changed({"accum": None}), each) for each in results])
    return list(results)


def _case(precision: str, gpus: int, phase: int, batch: int, accum: int | None) -> Case:
    accum = accum or max(1, _GLOBAL_BATCH[phase] // (gpus * batch))
    setup = Setup(
        device="cuda",
        precision=_PRECISIONS[precision],
        batch=batch,
        accum=accum,
        global_batch=batch * accum * gpus,
        dp=gpus,
    )
    return Case(workload="bert_pretraining", setup=setup, arg={"seq_len": _SEQ_LEN[phase]})


def _result(case: Case, rates: list[float], note: str) -> BenchResult:
    if not (good := [rate for rate in rates if rate]):
        return BenchResult.of(case, "error", reason="its log has no throughput", notes=[_NOTE])
    rate, samples = median(good), case.setup.global_batch or 0
    failed = [f"{len(rates) - len(good)} of its {len(rates)} launches failed"]
    return BenchResult.of(
        case,
        "ok",
        notes=[_NOTE, note, *failed * (good != rates)],
        samples_per_s=rate,
        tokens_per_s=rate * case.arg["seq_len"],
        step_ms=1000 * samples / rate,
    )

"""Adds imported results to the store, each run only once and under a machine name of its own."""

from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from steplab.compat.importing.result import ImportedRun
from steplab.compat.importing.sources import ImportOptions, ImportSource, Notice, read_sources
from steplab.core.environment import Environment, Hardware
from steplab.core.result import Result
from steplab.store.nights import NightInfo
from steplab.store.series import SeriesCase, fingerprint
from steplab.store.store import Store
from steplab.track import NightlyResult, load_histories

_IDENTIFYING_FIELDS = (
    *("status", "suite", "step_ms", "speedup", "compile_s", "peak_memory_mb", "memory_ratio"),
    *("graphs", "graph_breaks"),
)


def import_files(
    paths: Sequence[Path], options: ImportOptions, store: Path, notice: Notice
) -> list[ImportedRun]:
    """Everything is read before anything is written. Raises InputError."""
    sources = read_sources(paths, options, notice)
    runs = [_run_id(source, options) for source in sources]
    with Store(store, create=True) as stored:
        known = {run for (run,) in stored.database.rows("SELECT id FROM runs")}
        machines = _machines(stored, known, list(zip(sources, runs, strict=True)), options.machine)
        for machine in set(machines):
            own = [each for each, its in zip(sources, machines, strict=True) if its == machine]
            _fill_batches(stored, _environment(machine).hardware, own)
        done = [
            _add(stored, known, *each, notice) for each in zip(sources, runs, machines, strict=True)
        ]
    if not options.machine and any(source.archive is None for source in sources):
        notice("the files name no machine; pass --machine NAME to put the run in a history")
    if not all(source.dated for source in sources):
        notice("the run's date is its files' modification time; pass --date to set another")
    return done


def _run_id(source: ImportSource, options: ImportOptions) -> str:
    """An id that depends on the results, not on the files' location or format."""
    day = f"{source.started:%Y%m%d}-" * source.dated
    place = (options.machine, source.folder or (source.started if source.dated else None))
    # A fixed list, so that a field added in a later release does not change the id of an import.
    figures = fingerprint(
        [
            (_subject(r).key, [getattr(r, name, None) for name in _IDENTIFYING_FIELDS])
            for r in source.results
        ]
    )[:8]
    if source.folder:
        return f"{day}import-{fingerprint((place, options.labels))[:6]}-{figures}"
    return f"{day}import-{fingerprint((place, figures))[:12]}"


def _machines(
    store: Store, known: set[str], runs: list[tuple[ImportSource, str]], given: str | None
) -> list[str]:
    """Each run's machine name. An archive keeps its first name, even if it moves or is pruned."""
    seen = {source.archive: run for source, run in runs if source.archive and run in known}
    names = {archive: store.run(run).environment.host for archive, run in seen.items()}
    return [
        given or names.get(source.archive or "") or source.archive or f"unnamed machine {run[-6:]}"
        for source, run in runs
    ]


def _environment(machine: str) -> Environment:
    """Made-up hardware, so that imported runs never share a history with steplab's own runs."""
    hardware = Hardware(cpu=f"{machine} (imported)", cores=0, cpus=0, memory_mb=0)
    return Environment(host=machine, platform="", hardware=hardware, versions={}, flags={})


def _add(
    store: Store, known: set[str], source: ImportSource, run: str, machine: str, notice: Notice
) -> ImportedRun:
    stem = run.rpartition("-")[0]
    earlier = (each for each in known if source.folder and each.startswith(stem))
    if run not in known and (earlier_run := next(earlier, None)):
        notice(
            f"{source.folder} has changed since run {earlier_run} was imported; that run is kept"
        )
        run = earlier_run
    added, night = run not in known, _night(source.results)
    command = "nightly" if night else "bench"
    store.add_run(
        source.results, _environment(machine), source.started, command=command, night=night, run=run
    )
    known.add(run)
    stored = store.run(run)
    return ImportedRun(
        run=run,
        command=stored.command,
        started=stored.started,
        machine=stored.environment.host,
        statuses=stored.statuses,
        added=added,
    )


def _night(results: list[Result]) -> NightInfo | None:
    """Names a sweep for each precision, mode and device.

    The archive has a separate run for each precision. As one sweep, each run would seem to have
    lost the cases of the others.
    """
    if not isinstance(results[0], NightlyResult):
        return None
    ways = {f"{r.setup.precision} {r.setup.mode} on {r.setup.device}" for r in results}
    sweep = f"imported, checked by the dynamo harness's rule: {', '.join(sorted(ways))}"
    return NightInfo(sweep=sweep)


def _fill_batches(store: Store, hardware: Hardware, sources: list[ImportSource]) -> None:
    """Gives a crashed model the batch size of its other runs, so that they form one series.

    The harness writes no batch size for a model that crashed.
    """
    results = [result for source in sources for result in source.results]
    if all(result.setup.batch for result in results):
        return
    batches: dict[str, int | None]
    batches = {_model(_subject(r)): r.setup.batch for r in reversed(results) if r.setup.batch}
    for history in load_histories(store):
        subjects = [case.subject for case in history.cases if case.hardware == hardware]
        batches |= {_model(each): each.setup["batch"] for each in subjects if "batch" in each.setup}
    for result in results:
        model = _model(_subject(result))
        batches[model] = batch = result.setup.batch or batches.get(model)
        if not result.setup.batch:
            result.setup = replace(result.setup, batch=batch, global_batch=batch)


def _subject(result: Result) -> SeriesCase:
    return SeriesCase.of(result.case(), result)


def _model(subject: SeriesCase) -> str:
    return replace(subject, setup={k: v for k, v in subject.setup.items() if k != "batch"}).key

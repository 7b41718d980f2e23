"""Groups the given paths into runs: one for each folder, and one for all the single files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from steplab.compat.dynamo import archive
from steplab.compat.dynamo.csv_file import read_rows
from steplab.compat.dynamo.file_names import FileLabels
from steplab.compat.importing import dynamo, scan
from steplab.compat.importing.scan_lines import read_throughputs
from steplab.core.errors import InputError
from steplab.core.result import Result
from steplab.store.series import fingerprint

Notice = Callable[[str], None]


@dataclass(frozen=True, kw_only=True)
class ImportOptions:
    """The command's flags, which supply what the files do not state."""

    machine: str | None = None
    date: datetime | None = None
    labels: FileLabels
    accum: int | None = None
    decimal: str | None = None


@dataclass(frozen=True, kw_only=True)
class ImportSource:
    results: list[Result]
    started: datetime
    dated: bool
    """False where `started` is only the time that a file was last written."""
    folder: str | None = None
    """The name of the harness's folder, which is unique to its run."""
    archive: str | None = None
    """A name for the archive that it is in."""


def read_sources(
    paths: Sequence[Path], options: ImportOptions, notice: Notice
) -> list[ImportSource]:
    """The oldest first. Raises InputError."""
    sources: list[ImportSource] = []
    files = []
    for path in dict.fromkeys(path.expanduser().resolve() for path in paths):
        lookup = path if path.name == archive.LOOKUP else path / archive.LOOKUP
        if lookup.is_file():
            sources += _archive(lookup, options, notice)
        elif path.is_dir():
            sources.append(_folder(path, options, notice))
        else:
            files.append(path)
    sources += [_files(files, options, notice)] if files else []
    if not (sources := [source for source in sources if source.results]):
        raise InputError(f"{paths[0]} holds no results")
    return sorted(sources, key=lambda source: source.started)


def _archive(lookup: Path, options: ImportOptions, notice: Notice) -> Iterator[ImportSource]:
    if options.date:
        raise InputError("--date does not apply to an archive, whose folders have their own dates")
    folders = archive.listed_folders(lookup, notice)
    days: list[datetime] = []
    for folder in folders:
        day = archive.day_of(folder)
        assert day
        if not (results := _dynamo(archive.result_files(folder), options, notice)):
            notice(f"{folder} holds no results, so it is skipped")
        # Two archives may have the same name, so the name of the first folder tells them apart.
        name = f"archive {lookup.parent.name} {fingerprint(folders[0].name)[:4]}"
        started = day + timedelta(seconds=days.count(day))  # keeps a day's runs in order
        days.append(day)
        yield ImportSource(
            results=results, started=started, dated=True, folder=folder.name, archive=name
        )


def _folder(folder: Path, options: ImportOptions, notice: Notice) -> ImportSource:
    if not (files := archive.result_files(folder)):
        raise InputError(
            f"{folder} has no {archive.LOOKUP}, *_performance.csv or *_accuracy.csv; name the files"
        )
    source = _files(files, options, notice)
    own = folder.name if archive.day_of(folder) else None
    return ImportSource(
        results=source.results, started=source.started, dated=source.dated, folder=own
    )


def _files(paths: list[Path], options: ImportOptions, notice: Notice) -> ImportSource:
    scans = {path: read_throughputs(path, options.decimal) for path in paths}
    tables = [path for path, lines in scans.items() if not lines]
    if len(tables) == len(paths):
        results = _dynamo(tables, options, notice)
    elif tables:
        raise InputError(f"{tables[0]} has no throughput line, unlike the others; import it alone")
    elif any(options.labels):
        raise InputError(
            "a BERT scan's logs already name their setup; of the setup's flags, give only --accum"
        )
    else:
        results = scan.results_of((line for own in scans.values() for line in own), options.accum)
    days = {archive.day_of(path.parent) for path in paths}
    if len(days - {None}) > 1:
        raise InputError("the files are from several days; import their folders, or the archive")
    day = options.date or (days.pop() if len(days) == 1 else None)
    written = datetime.fromtimestamp(max(path.stat().st_mtime for path in paths), UTC)
    return ImportSource(results=results, started=day or written, dated=day is not None)


def _dynamo(paths: list[Path], options: ImportOptions, notice: Notice) -> list[Result]:
    rows = [
        row for path in paths for row in read_rows(path, options.labels, options.decimal, notice)
    ]
    if options.accum:
        raise InputError("--accum applies only to the BERT scan's logs")
    return dynamo.results_of(rows, lambda text: notice(f"{paths[0].parent}: {text}"))

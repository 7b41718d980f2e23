"""`steplab export`."""

from pathlib import Path

import click

from steplab.cli.output import notice, store_option, to_json
from steplab.compat.dynamo import export
from steplab.compat.export import results_of, run_document, to_csv
from steplab.core.errors import InputError
from steplab.core.result import Result
from steplab.store.series import same_hardware
from steplab.store.store import Store, StoredRun
from steplab.ui.numbers import plural


@click.command("export")
@click.argument("run", required=False)
@click.option("--all", "everything", is_flag=True, help="Export every run, the oldest first.")
@click.option(
    "--format",
    "form",
    type=click.Choice(["csv", "json", "dynamo"], case_sensitive=False),
    help="Default: json if the output ends in .json, else csv. dynamo writes a folder of CSVs in "
    "the format of PyTorch's benchmarks/dynamo scripts.",
)
@click.option("--json", "as_json", is_flag=True, help="The same as --format json.")
@click.option(
    "-o",
    "--output",
    type=click.Path(path_type=Path),
    metavar="PATH",
    help="Where to write (default: standard output).",
)
@store_option
def command(
    run: str | None,
    everything: bool,
    form: str | None,
    as_json: bool,
    output: Path | None,
    store: Path,
) -> None:
    """Write a run's results (by default the latest run's) as CSV or JSON.

    With --format dynamo, --all writes an archive of all runs that used the same hardware as the
    latest one.
    """
    if everything and run:
        raise InputError("give a run or --all, not both")
    with Store(store, notice=notice) as stored:
        chosen = stored.runs()[::-1] if everything else [stored.run(run)]
        runs = [(each, results_of(stored, each)) for each in chosen]
    if form == "dynamo":
        if as_json or output is None:
            raise InputError("--format dynamo writes CSV files: give -o FOLDER, and no --json")
        _write_folder(_dynamo_files(runs, everything), output)
        return
    by_ending = "json" if output and output.suffix.lower() == ".json" else "csv"
    if as_json or (form or by_ending) == "json":
        documents = [run_document(*pair) for pair in runs]
        text = to_json({"runs": documents} if everything else documents[0]) + "\n"
    else:
        text = to_csv(runs)
    _write(text.encode(), output)


def _dynamo_files(runs: list[tuple[StoredRun, list[Result]]], everything: bool) -> dict[str, str]:
    kept = [pair for pair in runs if pair[0].command in export.COMMANDS]
    hardware = [run.environment.hardware for run, _ in kept]
    kept = [pair for pair in kept if same_hardware(pair[0].environment.hardware, hardware[-1])]
    files = export.archive_files(kept) if everything or not kept else export.run_files(kept[0][1])
    if not files:
        raise InputError("the dynamo harness's files need a result of nightly, bench or check")
    if len(kept) < len(runs):
        notice(f"left out {plural(len(runs) - len(kept), 'run')} of other hardware or commands")
    return files


def _write_folder(files: dict[str, str], folder: Path) -> None:
    """Refuses a folder with CSVs: they would be overwritten, or read as part of this run."""
    if stale := min(folder.glob("*.csv"), default=None):
        raise InputError(f"{folder} already contains {stale.name}; name an empty folder")
    for name, text in files.items():
        try:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot write {folder}: {error.strerror}") from None
        _write(text.encode(), folder / name)
    notice(f"wrote {plural(len(files), 'file')} in {folder}")


def _write(data: bytes, output: Path | None) -> None:
    if output is None:
        click.echo(data, nl=False)
        return
    try:
        output.write_bytes(data)
    except OSError as error:
        raise InputError(f"cannot write {output}: {error.strerror}") from None

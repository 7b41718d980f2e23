"""`steplab import`."""

from datetime import datetime
from pathlib import Path

import click

from steplab.cli import output
from steplab.cli.options import decimal_option, device_option
from steplab.compat.dynamo.file_names import DTYPES, MODES, SUITES, FileLabels
from steplab.compat.importing import tables as imported
from steplab.compat.importing.command import import_files
from steplab.compat.importing.sources import ImportOptions
from steplab.core.errors import InputError
from steplab.readers.times import read_date


@click.command("import")
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--machine", metavar="NAME", help="Where it was measured. One name, one history.")
@click.option("--date", metavar="YYYY-MM-DD", help="When, with a time if you like.")
@click.option("--compile", metavar="NAME", help="The backend. These five override a file's name.")
@click.option("--suite", type=click.Choice(list(SUITES)))
@click.option("--precision", type=click.Choice([*DTYPES, "amp"]))
@click.option("--mode", type=click.Choice(list(MODES)))
@device_option("For rows without one.")
@click.option(
    "--accum",
    type=click.IntRange(1, 10**6),
    metavar="N",
    help="The BERT scan's accumulation: 1 for a fixed scan (default: the recipe's).",
)
@decimal_option
@output.store_option
@output.json_option
def command(
    paths: tuple[Path, ...],
    machine: str | None,
    date: str | None,
    accum: int | None,
    decimal: str | None,
    store: Path,
    as_json: bool,
    **labels: str | None,
) -> None:
    """Store the results of PyTorch's dynamo harness, or of the BERT scan.

    PATHS are the accuracy and performance CSVs of one run, a run's folder, an archive with its
    lookup.csv, or files with the scan's throughput lines. Importing twice adds nothing.
    """
    options = ImportOptions(
        machine=(machine or "").strip() or None,
        date=_date(date) if date is not None else None,
        labels=FileLabels(**{key: value or "" for key, value in labels.items()}),
        accum=accum,
        decimal=decimal,
    )
    notices: list[str] = []  # a refusal is the only message
    done = import_files(paths, options, store, notices.append)
    for text in dict.fromkeys(notices):
        output.notice(text)
    if as_json:
        output.print_json({"runs": done})
    else:
        output.print_lines(imported.lines(done, output.width()))


def _date(text: str) -> datetime:
    if (moment := read_date(text.strip())) is None or not 1970 <= moment.year <= 2999:
        raise InputError(f"--date: expected a date such as 2024-09-30, not {text!r}")
    return moment

"""`steplab import`."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path

import click
from rich.text import Text

from steplab.cli import output
from steplab.cli.spelling import decimal_option
from steplab.flows.importing.command import Imported, import_files
from steplab.flows.importing.sources import Options
from steplab.report.layout import Column, paragraph, table
from steplab.report.numbers import plural
from steplab.report.runs import tally
from steplab.spec.cell_times import read_date
from steplab.spec.dynamo_names import DTYPES, MODES, SUITES, Labels
from steplab.spec.errors import InputError

_MOST_RUNS = 10


@click.command("import")
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path))
@click.option("--machine", metavar="NAME", help="Where it was measured. One name, one history.")
@click.option("--date", metavar="YYYY-MM-DD", help="When, with a time if you like.")
@click.option("--compile", metavar="NAME", help="The backend. These five override a file's name.")
@click.option("--suite", type=click.Choice(list(SUITES)))
@click.option("--precision", type=click.Choice([*DTYPES, "amp"]))
@click.option("--mode", type=click.Choice(list(MODES)))
@click.option("--device", type=click.Choice(["cpu", "cuda"]), help="For rows without one.")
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
    options = Options(
        machine=(machine or "").strip() or None,
        date=_date(date) if date is not None else None,
        labels=Labels(**{key: value or "" for key, value in labels.items()}),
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
        output.print_lines(_lines(done, output.width()))


def _date(text: str) -> datetime:
    if (moment := read_date(text.strip())) is None or not 1970 <= moment.year <= 2999:
        raise InputError(f"--date: expected a date such as 2024-09-30, not {text!r}")
    return moment


def _lines(done: Sequence[Imported], width: int) -> Iterator[Text]:
    shown, added = done[-_MOST_RUNS:], sum(each.added for each in done)
    columns = [
        Column("command", [each.command for each in shown], left=True),
        Column("cases", [tally(each.statuses) for each in shown], left=True),
    ]
    yield from table([Column("run", [each.run for each in shown], left=True)], columns, width)
    if len(shown) < len(done):
        yield Text(f"and {len(done) - len(shown):,} earlier", "dim")
    machines = ", ".join(dict.fromkeys(each.machine for each in done))
    old = f"; the store had {len(done) - added:,} already" * (added < len(done))
    yield paragraph(f"Added {plural(added, 'run')} of {machines}{old}.", width)
    yield paragraph("steplab did not check them: any verdict is the other tool's.", width, "dim")

"""`steplab changes`."""

from pathlib import Path
from typing import Any

import click

from steplab.cli import output, stored_changes
from steplab.cli.options import decimal_option, min_effect_option
from steplab.core import values
from steplab.core.errors import InputError
from steplab.core.keys import at
from steplab.readers.times import DATE_ORDERS
from steplab.track.changes import file_tables
from steplab.track.changes.in_file import changes_in
from steplab.track.changes.series_file import CsvConventions, read_series

_CSV_ONLY = ("higher_is_better", "decimal", "dates", "keep_order", "column")
_STORE_ONLY = ("store", *(option.name for option in stored_changes.STORE_OPTIONS))


@click.command("changes", params=list(stored_changes.STORE_OPTIONS))
@click.argument("file", required=False, type=click.Path(path_type=Path))
@min_effect_option
@click.option(
    "--higher-is-better",
    is_flag=False,
    flag_value="*",
    multiple=True,
    metavar="[PATTERN]",
    help="Count a fall as the regression, in every series of FILE or in those that match PATTERN; "
    "repeatable.",
)
@decimal_option
@click.option(
    "--dates",
    type=click.Choice(DATE_ORDERS, case_sensitive=False),
    help="The order of day, month and year, if FILE's dates are ambiguous.",
)
@click.option(
    "--keep-order", is_flag=True, help="Use FILE's rows in file order; do not sort them by time."
)
@click.option(
    "--column",
    multiple=True,
    metavar="ROLE=TITLE",
    help="Which column of FILE holds the series, time or value, as in value=latency; repeatable.",
)
@output.store_option
@output.json_option
def command(file: Path | None, min_effect: float, store: Path, as_json: bool, **flags: Any) -> int:
    """Find sudden shifts and slow drifts, and cases that began to fail, recovered or disappeared.

    FILE is a CSV with the columns series,time,value. Without FILE, the stored runs are analysed.
    The exit status is 1 if there is a regression.
    """
    if file is None:
        _refuse(_CSV_ONLY, "goes with a CSV file; name the file before this flag")
        return stored_changes.run(store, min_effect, as_json, flags)
    _refuse(_STORE_ONLY, "is for the store, not for a CSV file")
    return _run_on_csv(file, min_effect, as_json, flags)


def _refuse(names: tuple[str | None, ...], why: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in names and source is click.core.ParameterSource.COMMANDLINE:
            raise InputError(f"{option.opts[0]} {why}")


def _run_on_csv(file: Path, min_effect: float, as_json: bool, flags: dict[str, Any]) -> int:
    with at("--column"):
        columns = dict(map(values.pair, flags["column"]))
    conventions = CsvConventions(
        decimal=flags["decimal"],
        dates=flags["dates"],
        keep_order=flags["keep_order"],
        columns=columns,
    )
    notices: list[str] = []  # held back, so that an error is printed alone
    measured = read_series(file, conventions, notices.append)
    found = changes_in(measured, min_effect, flags["higher_is_better"], notices.append)
    for text in notices:
        output.notice(text)
    if as_json:
        output.print_json({"changes": found})
    else:
        output.print_lines(file_tables.lines(measured, found, output.width()))
    return int(any(change.kind == "regression" for change in found))

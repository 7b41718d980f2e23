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

_OF_FILES = ("higher_is_better", "decimal", "dates", "keep_order", "column")
_OF_STORES = ("store", *(option.name for option in stored_changes.STORE_OPTIONS))


@click.command("changes", params=list(stored_changes.STORE_OPTIONS))
@click.argument("file", required=False, type=click.Path(path_type=Path))
@min_effect_option
@click.option(
    "--higher-is-better",
    is_flag=False,
    flag_value="*",
    multiple=True,
    metavar="[PATTERN]",
    help="In FILE a fall is the regression: in every series, or those that match; repeatable.",
)
@decimal_option
@click.option(
    "--dates",
    type=click.Choice(DATE_ORDERS, case_sensitive=False),
    help="The order of day, month and year, where FILE's dates could have several.",
)
@click.option("--keep-order", is_flag=True, help="Take FILE's rows as they come, not by time.")
@click.option(
    "--column",
    multiple=True,
    metavar="ROLE=TITLE",
    help="FILE's column for series, time or value; repeatable.",
)
@output.store_option
@output.json_option
def command(file: Path | None, min_effect: float, store: Path, as_json: bool, **flags: Any) -> int:
    """Find level shifts and drifts, and cases that newly fail, recover or vanish.

    FILE is a CSV with the columns series,time,value. Without it the store is read. The exit
    status is 1 if there is a regression.
    """
    if file is None:
        _refuse(_OF_FILES, "goes with a CSV file, named before it")
        return stored_changes.run(store, min_effect, as_json, flags)
    _refuse(_OF_STORES, "is for the store, not for a CSV file")
    return _of_file(file, min_effect, as_json, flags)


def _refuse(names: tuple[str | None, ...], why: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        source = context.get_parameter_source(option.name or "")
        if option.name in names and source is click.core.ParameterSource.COMMANDLINE:
            raise InputError(f"{option.opts[0]} {why}")


def _of_file(file: Path, min_effect: float, as_json: bool, flags: dict[str, Any]) -> int:
    with at("--column"):
        columns = dict(map(values.pair, flags["column"]))
    spelling = CsvConventions(
        decimal=flags["decimal"],
        dates=flags["dates"],
        keep_order=flags["keep_order"],
        columns=columns,
    )
    notices: list[str] = []  # a refusal is the only message
    measured = read_series(file, spelling, notices.append)
    found = changes_in(measured, min_effect, flags["higher_is_better"], notices.append)
    for text in notices:
        output.notice(text)
    if as_json:
        output.print_json({"changes": found})
    else:
        output.print_lines(file_tables.lines(measured, found, output.width()))
    return int(any(change.kind == "regression" for change in found))

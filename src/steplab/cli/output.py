"""Standard output holds tables or one JSON document; everything else goes to standard error."""

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path

import click
from rich.text import Text

from steplab.report.export import to_json
from steplab.store.store import DEFAULT_FOLDER

store_option = click.option(
    "--store",
    type=click.Path(path_type=Path),
    default=DEFAULT_FOLDER,
    metavar="DIR",
    help=f"The folder of results (default {DEFAULT_FOLDER}).",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")


def width() -> int:
    return max(40, shutil.get_terminal_size().columns)


def print_lines(lines: Iterable[Text]) -> None:
    if not sys.stdout.isatty():
        click.echo("\n".join(line.plain for line in lines))
        return
    from rich.console import Console  # slow to import, and needed only for colour

    Console(highlight=False, soft_wrap=True).print(Text("\n").join(lines))


def print_json(document: object) -> None:
    click.echo(to_json(document).encode())

"""Standard output holds tables or one JSON document; everything else goes to standard error."""

import shutil
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import click
import msgspec

from steplab.store import DEFAULT_FOLDER

if TYPE_CHECKING:
    from rich.text import Text

store_option = click.option(
    "--store",
    type=click.Path(path_type=Path),
    default=DEFAULT_FOLDER,
    metavar="DIR",
    help=f"The folder where results are stored (default {DEFAULT_FOLDER}).",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")


def width() -> int:
    return max(40, shutil.get_terminal_size().columns)


def print_lines(lines: Iterable["Text"]) -> None:
    if not sys.stdout.isatty():
        click.echo("\n".join(line.plain for line in lines))
        return
    from rich.console import Console  # slow to import, and needed only for colour
    from rich.text import Text

    Console(highlight=False, soft_wrap=True).print(Text("\n").join(lines))


def to_json(document: object) -> str:
    return msgspec.json.format(msgspec.json.encode(document), indent=2).decode()


def print_json(document: object) -> None:
    click.echo(to_json(document).encode())  # always UTF-8, whatever the terminal's encoding


def notice(text: str) -> None:
    """Prints to standard error. Wraps only on a terminal, so a log has one line per notice."""
    from steplab.ui.layout import paragraph, printable

    wrapped = sys.stderr.isatty()
    click.echo(paragraph(text, width()).plain if wrapped else printable(text), err=True)

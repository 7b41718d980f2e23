"""The flags that `profile` and `trace` share."""

from pathlib import Path

import click

html_option = click.option(
    "--html",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Write a self-contained HTML page with a timeline and the tables.",
)
overheads_option = click.option(
    "--overheads",
    type=click.Path(path_type=Path),
    metavar="FILE.json",
    help="Save each operator's CPU overheads, over all the traces, for `predict --overheads`.",
)

"""The flags that settle what a CSV leaves open."""

import click

from steplab.spec.cell_numbers import DECIMALS

decimal_option = click.option(
    "--decimal",
    type=click.Choice(DECIMALS, case_sensitive=False),
    help="The decimal mark, where a file's numbers could have either.",
)

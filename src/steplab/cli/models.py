"""`steplab models`."""

import click

from steplab.cli import output
from steplab.report.layout import Column, table
from steplab.report.numbers import magnitude
from steplab.zoo import catalogue


@click.command("models")
@output.json_option
def command(as_json: bool) -> None:
    """List the models of the zoo."""
    entries = list(catalogue.entries().values())
    if as_json:
        fields = ("name", "suites", "source", "near", "parameters")
        output.print_json({"models": [{f: getattr(entry, f) for f in fields} for entry in entries]})
        return
    columns = [
        Column("parameters", [magnitude(entry.parameters) for entry in entries]),
        Column("source", ["near: " * entry.near + entry.source for entry in entries], left=True),
        Column("suites", [", ".join(entry.suites) for entry in entries], left=True),
    ]
    names = Column("name", [entry.name for entry in entries], left=True)
    output.print_lines(table([names], columns, output.width()))

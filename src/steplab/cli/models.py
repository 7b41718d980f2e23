"""`steplab models`."""

from collections.abc import Iterator
from typing import Any

import click
from rich.text import Text

from steplab.cli import output
from steplab.cli.flags import read_matrix, read_part, selection_options
from steplab.flows.selection import select
from steplab.report.layout import Column, paragraph, printable, table
from steplab.report.numbers import magnitude
from steplab.spec.case import Case
from steplab.zoo import catalogue

_SHORT_SUITES = {"torchbench": "tb", "huggingface": "hf"}
_NARROWEST_SOURCE = 20


@click.command("models", params=[*selection_options()])
@output.json_option
def command(as_json: bool, **flags: Any) -> None:
    """List the models of the zoo, or those of a selection."""
    selection = select([read_matrix(flags)], read_part(flags), _notice)
    models = [_describe(case) for case, _ in selection.cases]
    if as_json:
        output.print_json({"models": models})
    else:
        output.print_lines(_lines(models, output.width()))


def _notice(text: str) -> None:
    click.echo(printable(text), err=True)


def _describe(case: Case) -> dict[str, Any]:
    if entry := catalogue.entries().get(case.workload):
        fields = ("name", "suites", "source", "near", "parameters")
        return {field: getattr(entry, field) for field in fields}
    return {
        "name": case.workload,
        "suites": [case.standing.suite] if case.standing.suite else [],
        "source": "not built" if case.standing.unbuilt else case.loads,
        "near": False,
        "parameters": None,
    }


def _lines(models: list[dict[str, Any]], width: int) -> Iterator[Text]:
    """One table with one row for each model, so a source gets the room that is left."""
    sizes = [magnitude(model["parameters"]) if model["parameters"] else "" for model in models]
    suites = [",".join(_SHORT_SUITES.get(s, s) for s in model["suites"]) for model in models]
    columns = [
        Column("name", [model["name"] for model in models], left=True),
        Column("params", sizes),
        Column("suite", suites, left=True),
    ]
    room = max(_NARROWEST_SOURCE, width - sum(column.width + 2 for column in columns))
    sources = [_source(model, room) for model in models]
    yield from table([*columns, Column("source", sources, left=True)], [], width)
    yield Text()
    legend = "tb: torchbench; hf: huggingface; near: only resembles the model of that name there."
    cut = " --json has the sources in full." * any(source.endswith("…") for source in sources)
    yield paragraph(f"{len(models):,} in all. {legend}{cut}", width, "dim")


def _source(model: dict[str, Any], room: int) -> str:
    source: str = "near: " * model["near"] + model["source"]
    if len(source) > room:
        source = source.removesuffix(f" {model['name']}")
    return source if len(source) <= room else source[: room - 1].rstrip() + "…"

"""`steplab models`."""

import textwrap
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
    """A source that does not fit goes on in the rows below, so that there is one table."""
    titles = ("name", "params", "suite")
    fixed = [
        (
            model["name"],
            magnitude(model["parameters"]) if model["parameters"] else "",
            ",".join(_SHORT_SUITES.get(suite, suite) for suite in model["suites"]),
        )
        for model in models
    ]
    taken = sum(max(map(len, cells)) + 2 for cells in zip(titles, *fixed, strict=True))
    room = max(_NARROWEST_SOURCE, width - taken)
    rows = []
    for cells, model in zip(fixed, models, strict=True):
        source = "near: " * model["near"] + model["source"]
        first, *rest = textwrap.wrap(source, room, subsequent_indent=" ") or [""]
        rows += [(*cells, first), *(("", "", "", line) for line in rest)]
    columns = [
        Column(title, cells, left=title != "params")
        for title, cells in zip((*titles, "source"), zip(*rows, strict=True), strict=True)
    ]
    yield from table(columns, [], width)
    yield Text()
    legend = "tb: torchbench; hf: huggingface; near: only resembles the model of that name there."
    yield paragraph(f"{len(models):,} in all. {legend}", width, "dim")

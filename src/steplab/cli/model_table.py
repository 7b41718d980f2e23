"""The list of models, for the terminal."""

from collections.abc import Iterator
from typing import Any

from rich.text import Text

from steplab.ui.layout import Column, paragraph, table
from steplab.ui.numbers import magnitude

_SHORT_SUITES = {"torchbench": "tb", "huggingface": "hf"}
_NARROWEST_SOURCE = 20


def lines(models: list[dict[str, Any]], width: int) -> Iterator[Text]:
    """One row for each model. The source column is cut to the width that the others leave."""
    sizes = [magnitude(model["parameters"]) if model["parameters"] else "" for model in models]
    suites = [",".join(_SHORT_SUITES.get(s, s) for s in model["suites"]) for model in models]
    columns = [
        Column("name", [model["name"] for model in models], left=True),
        Column("params", sizes),
        Column("suite", suites, left=True),
    ]
    source_width = max(_NARROWEST_SOURCE, width - sum(column.width + 2 for column in columns))
    sources = [_source(model, source_width) for model in models]
    yield from table([*columns, Column("source", sources, left=True)], [], width)
    yield Text()
    legend = (
        "tb: torchbench; hf: huggingface; near: similar to the suite's model of that name, but "
        "not identical."
    )
    cut = " Use --json to see the sources in full." * any(
        source.endswith("…") for source in sources
    )
    yield paragraph(f"{len(models):,} in all. {legend}{cut}", width, "dim")


def _source(model: dict[str, Any], source_width: int) -> str:
    source: str = "near: " * model["near"] + model["source"]
    if len(source) > source_width:
        source = source.removesuffix(f" {model['name']}")
    return source if len(source) <= source_width else source[: source_width - 1].rstrip() + "…"

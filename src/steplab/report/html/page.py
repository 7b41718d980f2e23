"""Fills in a template of this folder. Each extends `page.html`, and all values are escaped."""

from pathlib import Path

import jinja2

from steplab import __version__
from steplab.report.layout import printable


def render(template: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return printable(environment.get_template(template).render(version=__version__, **values))
